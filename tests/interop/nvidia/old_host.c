/* A server from an old image: calls cuInit in the library named, prints its glibc's version, and ends with its input. */

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *driver = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (driver == NULL) {
        fprintf(stderr, "cannot load the driver: %s\n", dlerror());
        return 1;
    }
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    init(0);
    puts(gnu_get_libc_version());
    while (getchar() != EOF) {
    }
    return 0;
}
