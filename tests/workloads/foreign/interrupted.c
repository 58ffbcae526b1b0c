/* A signal's handler, on the same stack, posts a receive to the QP whose ibv_post_send it has interrupted. */

#include <signal.h>
#include <sys/mman.h>

#include "loopback.h"

static struct ibv_qp *qp;
static struct ibv_send_wr *request;

static void post_receive_and_go_on(int signal)
{
	struct ibv_recv_wr receive = { 0 }, *refused;
	assert(ibv_post_recv(qp, &receive, &refused) == 0);
	mprotect(request, 4096, PROT_READ);
}

int main(void)
{
	struct ibv_send_wr *refused;
	qp = open_qp();
	request = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	mprotect(request, 4096, PROT_NONE);
	signal(SIGSEGV, post_receive_and_go_on);
	return ibv_post_send(qp, request, &refused);
}
