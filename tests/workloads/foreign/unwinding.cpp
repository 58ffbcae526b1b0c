/* Leaves verbs calls, and the frames above them, without returning. It makes 25 writes after each way of that. */

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "loopback.h"

static ibv_qp *qp;
/* ibv_get_cq_event only reads the descriptor, and nobody writes to this one. */
static ibv_comp_channel channel;
static sigjmp_buf escape;
static int destructors;

struct Guard {
	~Guard() { destructors++; }
};

/* Each write is deeper in the stack than the last, so that some are below any call that was left. */
static void write_deeper(int times, bool throws = false)
{
	Guard guard;
	write_once(qp);
	if (times > 1)
		write_deeper(times - 1, throws);
	else if (throws)
		throw 1;
}

static void *wait_for_event(void *)
{
	Guard guard;
	ibv_cq *cq;
	void *context;
	ibv_get_cq_event(&channel, &cq, &context);
	assert(!"no event comes");
	return nullptr;
}

int main()
{
	qp = open_qp();
	/* The provider's lock stays taken in the call that is left. */
	ibv_qp *spare = open_qp();
	int ends[2];
	assert(pipe(ends) == 0);
	channel.context = qp->context;
	channel.fd = ends[0];
	signal(SIGALRM, [](int) { siglongjmp(escape, 1); });
	signal(SIGSEGV, [](int) { siglongjmp(escape, 1); });
	wait_for_go();

	try {
		write_deeper(25, true);
	} catch (int) {
	}
	assert(destructors == 25);

	if (!sigsetjmp(escape, 1)) {
		ualarm(20000, 0);
		wait_for_event(nullptr);
	}
	write_deeper(25);

	if (!sigsetjmp(escape, 1)) {
		ibv_send_wr *unreadable = (ibv_send_wr *)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		ibv_post_send(spare, unreadable, &unreadable);
		assert(!"the provider reads the request");
	}
	signal(SIGSEGV, SIG_DFL);
	write_deeper(25);

	/* The thread's first cancellation point is in ibv_get_cq_event. */
	pthread_t thread;
	void *result;
	destructors = 0;
	pthread_create(&thread, nullptr, wait_for_event, nullptr);
	pthread_cancel(thread);
	pthread_join(thread, &result);
	assert(result == PTHREAD_CANCELED && destructors == 1);
	write_deeper(25);
}
