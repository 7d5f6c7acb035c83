//! Where glibc puts MLX's buffers, and when it gives them back to the system. Elsewhere this does nothing.

#![allow(unsafe_code)]

/// glibc keeps freed blocks of up to 32 MiB for reuse, which covers most tensors of a small model.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointer, and locks each arena that it works on.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has glibc map each buffer on its own, from now on, so that one that is freed leaves no resident
/// hole. Otherwise caches that change their sizes can take twice their memory.
pub fn keep_buffers_off_the_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointer, and locks the main arena.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 10);
        libc::mallopt(libc::M_TOP_PAD, 128 << 10);
        // Half of the mappings that Linux allows a process. Further buffers go on the heap.
        libc::mallopt(libc::M_MMAP_MAX, 1 << 15);
    }
}

/// Has glibc keep buffers on the heap, from now on, where freed pages serve one of any size. Otherwise a
/// prefill faults its temporary arrays in anew for each layer, which can take longer than computing them.
pub fn keep_buffers_on_the_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointer, and locks the main arena.
    unsafe {
        // The first is the most that glibc takes. The second keeps it from giving pages back after each layer.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}
