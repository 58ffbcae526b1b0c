/* Steps of compute, all-to-all and all-reduce, whose results are checked.
 *
 * Each rank prints "rank R pid P", then "rank R ready" after one exchange that connects it to every other, and
 * at the end "rank R sent M messages, B bytes". That is what its all-to-alls gave the other ranks after it was
 * ready. It leaves out MPI's own headers, and the few bytes of each all-reduce. */
#include <getopt.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct option OPTIONS[] = {
	{ "steps", required_argument, NULL, 'n' },
	{ "bytes", required_argument, NULL, 'b' },		  /* Each rank sends each other this much in a step. */
	{ "compute-us", required_argument, NULL, 'c' },		  /* Each rank sleeps this long before a step. */
	{ "slow-rank", required_argument, NULL, 'l' },		  /* This rank sleeps ten times as long. */
	{ "stop-rank", required_argument, NULL, 'r' },		  /* This rank prints "stopped" and sleeps for ever, */
	{ "stop-at", required_argument, NULL, 's' },		  /* in place of this step, counted from 0. */
	{ "wait-before-traffic", required_argument, NULL, 't' },  /* No step begins until this file exists. */
	{ "wait-before-teardown", required_argument, NULL, 'd' }, /* Nothing is destroyed until this one does. */
	{ 0 },
};

static int rank, ranks, bytes = 65536;
static unsigned char *out, *in;

static void wait_for(const char *file)
{
	while (file && access(file, F_OK))
		usleep(5000);
}

/* The byte that fills a message. It is never zero, as fresh memory is. */
static unsigned char filling(int from, int to, long step)
{
	return (from * 37 + to * 11 + step + 1) % 255 + 1;
}

static void exchange(long step)
{
	int sum, is_intact = 1;

	for (int peer = 0; peer < ranks; peer++)
		memset(out + (size_t)peer * bytes, filling(rank, peer, step), bytes);
	MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++) {
		unsigned char expected = filling(peer, rank, step);

		for (int at = 0; at < bytes; at++)
			is_intact &= in[(size_t)peer * bytes + at] == expected;
	}
	if (!is_intact || sum != ranks * (ranks - 1) / 2) {
		fprintf(stderr, "rank %d received wrong data in step %ld\n", rank, step);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

int main(int argc, char **argv)
{
	long steps = 100, compute_us = 0, slow_rank = -1, stop_rank = -1, stop_at = 10;
	const char *before_traffic = NULL, *before_teardown = NULL;

	for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;)
		switch (option) {
		case 'n': steps = atol(optarg); break;
		case 'b': bytes = atoi(optarg); break;
		case 'c': compute_us = atol(optarg); break;
		case 'l': slow_rank = atol(optarg); break;
		case 'r': stop_rank = atol(optarg); break;
		case 's': stop_at = atol(optarg); break;
		case 't': before_traffic = optarg; break;
		case 'd': before_teardown = optarg; break;
		default: return 2;
		}
	setlinebuf(stdout);
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (!(out = calloc(ranks, bytes)) || !(in = calloc(ranks, bytes)))
		MPI_Abort(MPI_COMM_WORLD, 1);

	printf("rank %d pid %d\n", rank, getpid());
	exchange(-1);
	printf("rank %d ready\n", rank);
	wait_for(before_traffic);
	for (long step = 0; step < steps; step++) {
		usleep(rank == slow_rank ? 10 * compute_us : compute_us);
		if (rank == stop_rank && step == stop_at)
			for (puts("stopped");;)
				pause();
		exchange(step);
	}
	printf("rank %d sent %ld messages, %ld bytes\n", rank, steps * (ranks - 1), steps * (ranks - 1) * bytes);
	wait_for(before_teardown);
	return MPI_Finalize();
}
