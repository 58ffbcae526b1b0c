/* Makes 100 writes. It is linked in several ways, also as a library for late.c. */

#include "loopback.h"

int main(void)
{
	struct ibv_qp *qp = open_qp();
	wait_for_go();
	for (int count = 0; count < 100; count++)
		write_once(qp);
	return 0;
}
