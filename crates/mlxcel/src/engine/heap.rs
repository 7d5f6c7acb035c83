//! Gives freed memory back to the system.

#![allow(unsafe_code)]

/// glibc keeps freed blocks of up to 32 MiB, and most tensors of a small model are such.
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and locks each arena that it works on.
    unsafe {
        libc::malloc_trim(0);
    }
}
