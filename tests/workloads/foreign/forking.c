/* Makes a QP, forks a child that only sleeps, and prints the child's pid. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1 }, .qp_type = IBV_QPT_RC };
	assert(ibv_create_qp(ibv_alloc_pd(context), &wanted));
	pid_t child = fork();
	if (child)
		dprintf(STDOUT_FILENO, "%d\n", child);
	pause();
}
