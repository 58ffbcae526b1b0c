/* Stands for a provider that is built with -fcf-protection: its own functions go in front of libmlx5's.
 *
 * It makes 100 writes, and prints for each function the offset of its probe and the byte that was there.
 */

#include "loopback.h"

#define LOOKED_AT 48

static struct ibv_context_ops real;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **refused)
{
	int error = real.post_send(qp, list, refused);
	if (!error)
		*refused = NULL;
	return error;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
	int found = real.poll_cq(cq, most, completions);
	return found < most ? found : most;
}

int main(void)
{
	struct ibv_qp *qp = open_qp();
	real = qp->context->ops;
	qp->context->ops.post_send = post_send;
	qp->context->ops.poll_cq = poll_cq;
	const volatile unsigned char *functions[] = { (void *)post_send, (void *)poll_cq };
	unsigned char before[2][LOOKED_AT];
	for (int which = 0; which < 2; which++) {
		memcpy(before[which], (void *)functions[which], LOOKED_AT);
		assert(memcmp(before[which], "\xf3\x0f\x1e\xfa", 4) == 0);
	}
	wait_for_go();
	for (int count = 0; count < 100; count++)
		write_once(qp);
	for (int which = 0; which < 2; which++) {
		int offset = 0;
		while (offset < LOOKED_AT && functions[which][offset] == before[which][offset])
			offset++;
		assert(offset < LOOKED_AT);
		printf("probe %d %d\n", offset, before[which][offset]);
	}
	return 0;
}
