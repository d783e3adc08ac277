/* What a program does without the library: plain CUDA calls on a GPU, malloc and memcpy on the CPU. */
#ifndef GPURDMA_TOOLS_EXCHANGE_PLAIN_H
#define GPURDMA_TOOLS_EXCHANGE_PLAIN_H

#include <stdbool.h>
#include <stddef.h>

void plain_start(bool on_gpu);

char *plain_allocate_pinned(size_t bytes);
void plain_free_pinned(char *memory);
char *plain_allocate_device(size_t bytes);
void plain_free_device(char *memory);

/* `stream` is 0 or 1. */
void plain_upload(int stream, char *device, const char *host, size_t bytes);
void plain_download(int stream, char *host, const char *device, size_t bytes);
void plain_synchronize(int stream);

#endif
