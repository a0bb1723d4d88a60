// The calls that -fsanitize=thread,bounds inserts. They go to the emulator, not to a sanitizer runtime.
#pragma once

#define MSL_WATCH(address, bytes, kind) msl::detail::services->access(address, bytes, msl::detail::kind)
#define MSL_ACCESS_HOOKS(n)                                                  \
  MSL_HOOK void __tsan_read##n(void* p) { MSL_WATCH(p, n, READ); }           \
  MSL_HOOK void __tsan_write##n(void* p) { MSL_WATCH(p, n, WRITE); }         \
  MSL_HOOK void __tsan_unaligned_read##n(void* p) { MSL_WATCH(p, n, READ); } \
  MSL_HOOK void __tsan_unaligned_write##n(void* p) { MSL_WATCH(p, n, WRITE); }

MSL_ACCESS_HOOKS(1)
MSL_ACCESS_HOOKS(2)
MSL_ACCESS_HOOKS(4)
MSL_ACCESS_HOOKS(8)
MSL_ACCESS_HOOKS(16)

MSL_HOOK void __tsan_read_range(void* p, long n) { MSL_WATCH(p, n, READ); }
MSL_HOOK void __tsan_write_range(void* p, long n) { MSL_WATCH(p, n, WRITE); }
MSL_HOOK void __tsan_init() {}
MSL_HOOK void __tsan_func_entry(void*) {}
MSL_HOOK void __tsan_func_exit(void*) {}

// Copies of whole structs and arrays arrive as these, under either name. The volatile stores keep the
// compiler from turning a loop back into a call of itself.
#define MSL_COPY_HOOK(name)                                                                   \
  MSL_HOOK void* name(void* to, const void* from, unsigned long n) {                          \
    MSL_WATCH(from, n, READ);                                                                 \
    MSL_WATCH(to, n, WRITE);                                                                  \
    for (unsigned long i = 0, at; i < n; ++i) {                                               \
      at = to < from ? i : n - 1 - i;                                                         \
      ((volatile char*)to)[at] = ((const char*)from)[at];                                     \
    }                                                                                         \
    return to;                                                                                \
  }
#define MSL_FILL_HOOK(name)                                                     \
  MSL_HOOK void* name(void* to, int byte, unsigned long n) {                    \
    MSL_WATCH(to, n, WRITE);                                                    \
    for (unsigned long i = 0; i < n; ++i) ((volatile char*)to)[i] = char(byte); \
    return to;                                                                  \
  }

MSL_COPY_HOOK(memcpy)
MSL_COPY_HOOK(memmove)
MSL_COPY_HOOK(__tsan_memcpy)
MSL_COPY_HOOK(__tsan_memmove)
MSL_FILL_HOOK(memset)
MSL_FILL_HOOK(__tsan_memset)

MSL_HOOK void __ubsan_handle_out_of_bounds(void* at, void*) {
  msl::detail::services->fail("out-of-bounds array index", ((msl::detail::SourceLocation*)at)->line);
}
