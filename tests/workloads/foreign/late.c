/* Has no RDMA library until a line of input. Then it loads the library that its argument names, and runs its main. */

#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments)
{
	char line[64];
	puts("waiting");
	fflush(stdout);
	if (count != 2 || !fgets(line, sizeof line, stdin))
		return 1;
	int (*loaded_main)(void) = dlsym(dlopen(arguments[1], RTLD_NOW), "main");
	return loaded_main();
}
