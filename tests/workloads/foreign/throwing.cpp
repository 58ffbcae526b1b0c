/* Unwinds through verbs calls, in three ways. It makes 25 writes first, and after each. */

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "loopback.h"

static int destructors;

struct Guard {
	~Guard() { destructors++; }
};

template <typename Call> static void expect_exception(Call call)
{
	try {
		Guard guard;
		call();
		assert(!"it throws");
	} catch (int) {
	}
}

/* The provider's lock stays taken in a call that is left, so each has a QP of its own. */
static void *post_unreadable(void *qp)
{
	Guard guard;
	ibv_send_wr *unreadable = (ibv_send_wr *)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ibv_post_send((ibv_qp *)qp, unreadable, &unreadable);
	return nullptr;
}

static void create_with_a_throwing_allocator(ibv_qp *like)
{
	ibv_parent_domain_init_attr domain = {};
	domain.pd = like->pd;
	domain.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
	domain.alloc = [](ibv_pd *, void *, size_t, size_t, uint64_t) -> void * { throw 1; };
	domain.free = [](ibv_pd *, void *, void *, uint64_t) {};
	ibv_pd *pd = ibv_alloc_parent_domain(like->context, &domain);
	ibv_qp_init_attr shape = {};
	shape.send_cq = shape.recv_cq = like->send_cq;
	shape.qp_type = IBV_QPT_RC;
	shape.cap.max_send_wr = shape.cap.max_send_sge = 4;
	expect_exception([&] { ibv_create_qp(pd, &shape); });
	assert(ibv_dealloc_pd(pd) == 0);
}

int main()
{
	ibv_qp *qp = open_qp(), *spare = open_qp(), *other_spare = open_qp();
	auto write_some = [&](int unwound) {
		assert(destructors == unwound);
		for (int count = 0; count < 25; count++)
			write_once(qp);
	};
	wait_for_go();
	write_some(0);

	create_with_a_throwing_allocator(qp);
	write_some(1);

	signal(SIGSEGV, [](int) { throw 1; });
	expect_exception([&] { post_unreadable(spare); });
	write_some(3);

	/* That unwinds as a cancellation does. The handler above was left with the signal blocked. */
	sigset_t none;
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, nullptr);
	signal(SIGSEGV, [](int) { pthread_exit(nullptr); });
	pthread_t thread;
	pthread_create(&thread, nullptr, post_unreadable, other_spare);
	pthread_join(thread, nullptr);
	write_some(4);
}
