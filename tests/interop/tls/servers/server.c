// Streams `max_tokens` tokens, with a thread for each connection and the TLS library on its socket.
// Arguments: port, certificate, key. It runs under a seccomp filter, as containers do.
#include <arpa/inet.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// Declared here, so that it builds against OpenSSL and BoringSSL with neither's headers.
void *TLS_server_method(void), *SSL_CTX_new(void *), *SSL_new(void *), SSL_free(void *);
int SSL_CTX_use_certificate_chain_file(void *, const char *), SSL_CTX_use_PrivateKey_file(void *, const char *, int);
int SSL_set_fd(void *, int), SSL_accept(void *), SSL_read(void *, void *, int), SSL_write(void *, const void *, int);

enum { PEM = 1, SYS_URETPROBE = 335 };

static void *context;

static long number(const char *request, const char *name) {
    const char *found = strstr(request, name);
    return found ? atol(found + strlen(name)) : 0;
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int event(void *ssl, const char *data) {
    char chunk[512];
    return SSL_write(ssl, chunk, sprintf(chunk, "%zx\r\ndata: %s\n\n\r\n", strlen(data) + 8, data)) > 0;
}

// A request is read a byte at a time, up to the brace that ends its flat body.
static int serve(void *ssl) {
    char request[4096] = {0}, finish[128];
    for (size_t length = 0; !strchr(request, '}'); length++)
        if (length == sizeof request - 1 || SSL_read(ssl, request + length, 1) != 1) return 0;
    const char head[] = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
    SSL_write(ssl, head, sizeof head - 1);

    long pause = number(request, "\"pause_ms\":"), began = nanoseconds();
    for (long left = number(request, "\"max_tokens\":"); left > 0; left--) {
        if (pause) usleep(pause * 1000);
        if (!event(ssl, "{\"choices\":[{\"index\":0,\"delta\":{\"content\":\"a\"}}]}")) return 0;
    }
    sprintf(finish, "{\"choices\":[{\"index\":0,\"finish_reason\":\"stop\"}],\"took_ns\":%ld}", nanoseconds() - began);
    return event(ssl, finish) && event(ssl, "[DONE]") && SSL_write(ssl, "0\r\n\r\n", 5) > 0;
}

static void *converse(void *descriptor) {
    void *ssl = SSL_new(context);
    setsockopt((long)descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    SSL_set_fd(ssl, (long)descriptor);
    if (SSL_accept(ssl) == 1)
        while (serve(ssl)) {}
    SSL_free(ssl);
    close((long)descriptor);
    return NULL;
}

int main(int count, char **arguments) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_URETPROBE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (count != 4 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}))
        return 2;
    signal(SIGPIPE, SIG_IGN);

    context = SSL_CTX_new(TLS_server_method());
    struct sockaddr_in address = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (SSL_CTX_use_certificate_chain_file(context, arguments[2]) != 1 ||
        SSL_CTX_use_PrivateKey_file(context, arguments[3], PEM) != 1 ||
        bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1024))
        return 3;
    for (pthread_t thread;;) {
        pthread_create(&thread, NULL, converse, (void *)(long)accept(listener, NULL, NULL));
        pthread_detach(thread);
    }
}
