/* A QP on the stand-in card, for the programs that test linking and other languages. It is C and C++ alike. */

#include <assert.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

static inline struct ibv_qp *open_qp(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	assert(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	assert(context);
	struct ibv_qp_init_attr shape;
	memset(&shape, 0, sizeof shape);
	shape.send_cq = shape.recv_cq = ibv_create_cq(context, 4, NULL, NULL, 0);
	shape.qp_type = IBV_QPT_RC;
	shape.cap.max_send_wr = shape.cap.max_send_sge = shape.cap.max_recv_wr = shape.cap.max_recv_sge = 4;
	struct ibv_qp *qp = ibv_create_qp(ibv_alloc_pd(context), &shape);
	assert(qp);

	struct ibv_qp_attr attributes;
	memset(&attributes, 0, sizeof attributes);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		attributes.qp_state = (enum ibv_qp_state)state;
		assert(ibv_modify_qp(qp, &attributes, IBV_QP_STATE) == 0);
	}
	return qp;
}

/* Writes 64 bytes, and waits for that. The card moves no payload, so none is named. */
static inline void write_once(struct ibv_qp *qp)
{
	struct ibv_sge piece = { 0, 64, 0 };
	struct ibv_send_wr request, *refused;
	memset(&request, 0, sizeof request);
	request.sg_list = &piece;
	request.num_sge = 1;
	request.opcode = IBV_WR_RDMA_WRITE;
	request.send_flags = IBV_SEND_SIGNALED;
	assert(ibv_post_send(qp, &request, &refused) == 0);
	struct ibv_wc completion;
	while (ibv_poll_cq(qp->send_cq, 1, &completion) == 0)
		sched_yield();
	assert(completion.status == IBV_WC_SUCCESS);
}

/* Prints `ready`, then waits for a line, or the end, of standard input. */
static inline void wait_for_go(void)
{
	char line[64];
	puts("ready");
	fflush(stdout);
	(void)!fgets(line, sizeof line, stdin);
}
