/* For each line of its input it makes 10 writes, and loads and unloads a library. On the line `lock` it first locks its memory. */

#include <dlfcn.h>
#include <sys/mman.h>

#include "loopback.h"

int main(void)
{
	struct ibv_qp *qp = open_qp();
	char line[64];
	setvbuf(stdout, NULL, _IOLBF, 0);
	puts("ready");
	for (int step = 1; fgets(line, sizeof line, stdin); step++) {
		assert(strcmp(line, "lock\n") != 0 || mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
		for (int count = 0; count < 10; count++)
			write_once(qp);
		assert(dlclose(dlopen("libresolv.so.2", RTLD_NOW)) == 0);
		printf("step %d is done\n", step);
	}
	return 0;
}
