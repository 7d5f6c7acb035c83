//! Opens a safetensors file through MLX, which loads each tensor when it is first evaluated.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mlx_rs::{Array, Stream};
use mlx_sys::{mlx_io_vtable, mlx_map_string_to_array};

use crate::backend::ffi;
use crate::{Error, Result};

/// A file that MLX sees with a header of ours.
pub(super) struct Masked {
    file: File,
    size: u64,
    /// The header, after its length.
    start: Vec<u8>,
    /// How much later than in the file MLX sees each byte.
    shift: usize,
    position: AtomicU64,
}

impl Masked {
    /// `header` takes the place of the file's own, which has the same length.
    pub fn replacing(header: &[u8], file: File, size: u64) -> Self {
        let start = [&(header.len() as u64).to_le_bytes(), header].concat();
        Self { file, size, start, shift: 0, position: AtomicU64::new(0) }
    }

    /// The whole file follows `header`.
    pub fn behind(header: &[u8], file: File, size: u64) -> Self {
        let masked = Self::replacing(header, file, size);
        Self { shift: masked.start.len(), size: size + masked.start.len() as u64, ..masked }
    }

    /// Fills `buffer` and returns its length, or returns 0 on failure.
    fn read_at(&self, buffer: &mut [u8], offset: usize) -> usize {
        let shown = self.start.get(offset..).unwrap_or_default();
        let (ours, rest) = buffer.split_at_mut(shown.len().min(buffer.len()));
        ours.copy_from_slice(&shown[..ours.len()]);
        let in_file = (offset + ours.len()).saturating_sub(self.shift);
        if self.file.read_exact_at(rest, in_file as u64).is_ok() { buffer.len() } else { 0 }
    }

    fn seek(&self, offset: i64, whence: c_int) -> c_int {
        let base = match whence {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => self.position.load(Relaxed),
            _ => self.size,
        };
        let Some(position) = base.checked_add_signed(offset) else {
            return -1;
        };
        self.position.store(position, Relaxed);
        0
    }
}

/// The lazy tensors `names`, from `masked` if it is given, and otherwise from the file at `path`.
/// Unlike mlx-rs, this accepts a path that is not UTF-8.
pub(super) fn open(
    path: &Path,
    masked: Option<Masked>,
    names: Vec<String>,
) -> Result<HashMap<String, Array>> {
    let file = CString::new(path.as_os_str().as_bytes()).map_err(Error::input)?;
    ffi::install_error_handler();
    let stream = Stream::thread_local_or_cpu();
    // SAFETY: each handle is made, used and freed here. MLX owns the box from `mlx_io_reader_new`
    // on, and hands it to `free` after the last tensor has let go of the reader.
    unsafe {
        let mut tensors = mlx_sys::mlx_map_string_to_array_new();
        let mut notes = mlx_sys::mlx_map_string_to_string_new();
        let status = match masked {
            None => mlx_sys::mlx_load_safetensors(
                &mut tensors,
                &mut notes,
                file.as_ptr(),
                stream.as_ptr(),
            ),
            Some(masked) => {
                let reader =
                    mlx_sys::mlx_io_reader_new(Box::into_raw(Box::new(masked)).cast(), VTABLE);
                let status = mlx_sys::mlx_load_safetensors_reader(
                    &mut tensors,
                    &mut notes,
                    reader,
                    stream.as_ptr(),
                );
                mlx_sys::mlx_io_reader_free(reader);
                status
            }
        };
        let find = |name: String| Some((name.clone(), find(tensors, &name)?));
        let found = if status == 0 { names.into_iter().map(find).collect() } else { None };
        mlx_sys::mlx_map_string_to_array_free(tensors);
        mlx_sys::mlx_map_string_to_string_free(notes);
        found.ok_or_else(|| Error::model("MLX cannot read its header"))
    }
}

/// # Safety
/// `tensors` is live.
unsafe fn find(tensors: mlx_map_string_to_array, name: &str) -> Option<Array> {
    let name = CString::new(name).ok()?;
    let mut tensor = ffi::ABSENT;
    // SAFETY: on success the handle is a new array that nothing else owns.
    unsafe {
        let status = mlx_sys::mlx_map_string_to_array_get(&mut tensor, tensors, name.as_ptr());
        (status == 0).then(|| Array::from_ptr(tensor))
    }
}

/// MLX calls each callback with the `Masked` that `open` gave it, and with a buffer of `count` bytes.
const VTABLE: mlx_io_vtable = mlx_io_vtable {
    is_open: Some(always),
    good: Some(always),
    tell: Some(tell),
    seek: Some(seek),
    read: Some(read),
    read_at_offset: Some(read_at),
    write: None,
    label: Some(label),
    free: Some(free),
};

extern "C" fn always(_: *mut c_void) -> bool {
    true
}

extern "C" fn label(_: *mut c_void) -> *const c_char {
    c"a safetensors file".as_ptr()
}

unsafe extern "C" fn tell(file: *mut c_void) -> usize {
    // SAFETY: see `VTABLE`.
    unsafe { &*file.cast::<Masked>() }.position.load(Relaxed) as usize
}

unsafe extern "C" fn seek(file: *mut c_void, offset: i64, whence: c_int) -> c_int {
    // SAFETY: see `VTABLE`.
    unsafe { &*file.cast::<Masked>() }.seek(offset, whence)
}

unsafe extern "C" fn read(file: *mut c_void, data: *mut c_char, count: usize) -> usize {
    // SAFETY: see `VTABLE`.
    unsafe {
        let offset = (*file.cast::<Masked>()).position.fetch_add(count as u64, Relaxed);
        read_at(file, data, count, offset as usize)
    }
}

unsafe extern "C" fn read_at(
    file: *mut c_void,
    data: *mut c_char,
    count: usize,
    offset: usize,
) -> usize {
    if count == 0 {
        return 0;
    }
    // SAFETY: see `VTABLE`. The bytes are initialised before they become a slice.
    unsafe {
        data.write_bytes(0, count);
        (*file.cast::<Masked>()).read_at(slice::from_raw_parts_mut(data.cast(), count), offset)
    }
}

unsafe extern "C" fn free(file: *mut c_void) {
    // SAFETY: see `VTABLE`. This is the last call.
    drop(unsafe { Box::from_raw(file.cast::<Masked>()) });
}
