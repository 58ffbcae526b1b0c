/*
 * mixer SEED: does what a tracer is likely to disturb, in an order that the seed chooses, and executes itself halfway.
 * It prints what it observes, which is the same on every run, and last its count of its writes, which is not.
 */

#include <signal.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "loopback.h"

static std::mt19937 dice;
static std::atomic<long> writes;
/* A handler and a fiber each have a QP of their own, because the provider's locks are not reentrant. */
static ibv_qp *main_qp, *handler_qp, *fiber_qp;
static volatile sig_atomic_t handled, strays;
static char handler_stack[1 << 18], fiber_stack[1 << 18];
static ucontext_t scheduler, fiber;
static volatile bool is_fiber_done;

static void write_some(ibv_qp *qp, int count)
{
	for (; count > 0; count--, writes++)
		write_once(qp);
}

static void handle(int signal, void (*handler)(int), int flags)
{
	struct sigaction action = {};
	action.sa_handler = handler;
	action.sa_flags = flags;
	sigaction(signal, &action, nullptr);
}

static void mask(int how, int signal)
{
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, signal);
	pthread_sigmask(how, &set, nullptr);
}

/* SIGALRM is blocked in every thread, except in the one that runs `work` under an interval timer. */
template <typename Work> static void under_timer(void (*handler)(int), int flags, Work work)
{
	itimerval often = { { 0, 1500 }, { 0, 100 } }, never = {};
	handle(SIGALRM, handler, flags);
	setitimer(ITIMER_REAL, &often, nullptr);
	work();
	setitimer(ITIMER_REAL, &never, nullptr);
}

/* Runs `body` on a stack of its own, and writes each time that it yields. */
static void run_fiber(void (*body)())
{
	getcontext(&fiber);
	fiber.uc_stack = { fiber_stack, 0, sizeof fiber_stack };
	fiber.uc_link = &scheduler;
	makecontext(&fiber, body, 0);
	for (is_fiber_done = false; !is_fiber_done; write_some(main_qp, 1))
		swapcontext(&scheduler, &fiber);
}

static void queued_signals()
{
	int count = 1 + dice() % 20;
	handled = 0;
	handle(SIGRTMIN, [](int) { write_some(handler_qp, 1), handled = handled + 1; }, SA_ONSTACK);
	mask(SIG_BLOCK, SIGRTMIN);
	for (int sent = 0; sent < count; sent++)
		pthread_sigqueue(pthread_self(), SIGRTMIN, {});
	mask(SIG_UNBLOCK, SIGRTMIN);
	printf("%d of %d signals came\n", handled, count);
}

static void handler_on_another_stack()
{
	under_timer([](int) { write_some(handler_qp, 1); }, SA_ONSTACK, [] {
		mask(SIG_UNBLOCK, SIGALRM);
		write_some(main_qp, 300);
		mask(SIG_BLOCK, SIGALRM);
	});
	puts("a timer's handler wrote");
}

static void preempted_fiber()
{
	under_timer([](int) { swapcontext(&fiber, &scheduler); }, 0, [] {
		run_fiber([] {
			mask(SIG_UNBLOCK, SIGALRM);
			write_some(fiber_qp, 300);
			mask(SIG_BLOCK, SIGALRM);
			is_fiber_done = true;
		});
	});
	puts("a fiber was preempted");
}

static void yielding_allocator()
{
	run_fiber([] {
		ibv_parent_domain_init_attr domain = {};
		domain.pd = fiber_qp->pd;
		domain.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
		domain.alloc = [](ibv_pd *, void *, size_t, size_t, uint64_t) {
			swapcontext(&fiber, &scheduler);
			return IBV_ALLOCATOR_USE_DEFAULT;
		};
		domain.free = [](ibv_pd *, void *, void *, uint64_t) {};
		ibv_qp_init_attr shape = {};
		shape.send_cq = shape.recv_cq = fiber_qp->send_cq;
		shape.qp_type = IBV_QPT_RC;
		shape.cap.max_send_wr = shape.cap.max_send_sge = 4;
		ibv_qp *qp = ibv_create_qp(ibv_alloc_parent_domain(fiber_qp->context, &domain), &shape);
		printf("a QP that was made in a fiber is destroyed with %d\n", qp ? ibv_destroy_qp(qp) : -1);
		is_fiber_done = true;
	});
}

static void exception()
{
	struct Guard {
		~Guard() { write_some(main_qp, 1); }
	};
	try {
		Guard guard;
		write_some(main_qp, 2);
		throw int(dice() % 100);
	} catch (int number) {
		printf("caught %d\n", number);
	}
}

/* SIGCHLD is ignored by default, and so must neither end the wait nor begin it anew. */
static void timeout_while_children_exit()
{
	int status = dice() % 100, ended, poller = epoll_create1(0);
	pid_t child = fork();
	if (child == 0)
		usleep(2000), _exit(status);
	epoll_event event;
	printf("epoll_wait gave %d\n", epoll_wait(poller, &event, 1, 20));
	waitpid(child, &ended, 0);
	printf("a child ended with %#x\n", ended);
	close(poller);
}

static void spawned_program()
{
	std::string script = "exit " + std::to_string(dice() % 100);
	const char *words[] = { "sh", "-c", script.c_str(), nullptr };
	pid_t child;
	int ended;
	posix_spawnp(&child, "sh", nullptr, nullptr, (char **)words, environ);
	waitpid(child, &ended, 0);
	printf("a program ended with %#x\n", ended);
}

static void another_device()
{
	std::thread([] { write_some(open_qp(), 3); }).join();
	puts("a thread opened the device");
}

/* Threads that stay in a system call which a stop or a signal would cut short. */
struct Sleepers {
	static constexpr size_t BYTES = 1 << 20;
	int sockets[2], pipe_ends[2], poller = epoll_create1(0);
	long received = 0, written = 0, polled = 0;
	std::vector<char> in = std::vector<char>(BYTES), out = std::vector<char>(BYTES);
	std::vector<std::thread> threads;

	Sleepers()
	{
		assert(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 && pipe(pipe_ends) == 0);
		assert(send(sockets[1], "half", 4, 0) == 4);
		threads.emplace_back([this] { received = recv(sockets[0], in.data(), 8, MSG_WAITALL); });
		threads.emplace_back([this] { written = write(pipe_ends[1], out.data(), BYTES), close(pipe_ends[1]); });
		threads.emplace_back([this] {
			epoll_event event = { EPOLLIN, {} };
			epoll_ctl(poller, EPOLL_CTL_ADD, sockets[1], &event);
			polled = epoll_wait(poller, &event, 1, -1);
		});
	}

	~Sleepers()
	{
		assert(send(sockets[1], "more", 4, 0) == 4 && send(sockets[0], "", 1, 0) == 1);
		for (char block[4096]; read(pipe_ends[0], block, sizeof block) > 0;) {
		}
		for (std::thread &thread : threads)
			thread.join();
		printf("recv gave %ld, write %ld, epoll_wait %ld\n", received, written, polled);
	}
};

int main(int count, char **words)
{
	bool is_first_half = count == 2;
	dice.seed(2 * atoi(words[1]) + is_first_half);
	writes = is_first_half ? 0 : atol(words[2]);
	setvbuf(stdout, nullptr, _IOLBF, 0);
	mask(SIG_BLOCK, SIGALRM);
	stack_t stack = { handler_stack, 0, sizeof handler_stack };
	sigaltstack(&stack, nullptr);
	for (int signal : { SIGURG, SIGCONT, SIGWINCH, SIGTRAP, SIGUSR1, SIGUSR2, SIGPROF })
		handle(signal, [](int) { strays = strays + 1; }, 0);
	main_qp = open_qp(), handler_qp = open_qp(), fiber_qp = open_qp();

	std::vector<void (*)()> steps;
	for (int round = 0; round < 2; round++)
		steps.insert(steps.end(), { queued_signals, handler_on_another_stack, preempted_fiber, yielding_allocator,
					    exception, timeout_while_children_exit, spawned_program, another_device });
	std::shuffle(steps.begin(), steps.end(), dice);
	{
		Sleepers sleepers;
		if (is_first_half)
			wait_for_go();
		for (auto step : steps)
			step();
	}
	sigset_t blocked;
	pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
	printf("%d stray signals, and the mask is %lx\n", strays, *(unsigned long *)&blocked);
	if (is_first_half)
		execl(words[0], words[0], words[1], std::to_string(writes).c_str(), nullptr);
	printf("{\"writes\": %ld}\n", writes.load());
}
