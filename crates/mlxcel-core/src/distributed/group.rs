//! MLX's distributed back ends: its ring over TCP, and jaccl over Thunderbolt.

#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, OsStr};
use std::io::Write;
use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicBool, Ordering};

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::mlx_distributed_group;
use tempfile::NamedTempFile;

use crate::backend::ffi;
use crate::{Error, ErrorKind, Result};

/// Names MLX's table of Thunderbolt devices, and so asks for jaccl.
const DEVICES_VARIABLE: &str = "MLX_IBV_DEVICES";

/// MLX keeps a process's group for good.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// The processes that MLX has connected.
pub struct Group(mlx_distributed_group);

// SAFETY: the handle is a shared pointer that is never changed or freed. Both back ends keep the
// connections to the left apart from those to the right, so one thread may send while one receives.
unsafe impl Send for Group {}
// SAFETY: as above.
unsafe impl Sync for Group {}

impl Group {
    /// The back end that [`Self::join`] would use, or why it could not.
    pub fn backend() -> Result<&'static CStr> {
        let backend = if env::var_os(DEVICES_VARIABLE).is_some() { c"jaccl" } else { c"ring" };
        ffi::install_error_handler();
        if IS_TAKEN.load(Ordering::SeqCst) {
            return Err(already_joined());
        }
        // SAFETY: the name is a C string.
        if !unsafe { mlx_sys::mlx_distributed_is_available(backend.as_ptr()) } {
            let message = format!(
                "MLX's {backend:?} back end is not available here; jaccl, which \
                 {DEVICES_VARIABLE} chooses, needs macOS 26.2 with RDMA switched on"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(backend)
    }

    /// Listens on the address of `rank`, and waits for the neighbours, for ever if one never comes.
    pub fn join(addresses: &[SocketAddrV4], rank: usize) -> Result<Self> {
        let backend = Self::backend()?;
        if IS_TAKEN.swap(true, Ordering::SeqCst) {
            return Err(already_joined());
        }
        let hostfile = write_hostfile(addresses)
            .map_err(|error| Error::writing(&env::temp_dir().join("hostfile"), error))?;
        let set = |name: &str, value: &OsStr| {
            // SAFETY: MLX takes these from nowhere else. Rust's own readers share a lock with this
            // call, and `Loader::hosts` tells applications to keep other readers away.
            unsafe { env::set_var(name, value) }
        };
        set("MLX_RANK", rank.to_string().as_ref());
        set("MLX_HOSTFILE", hostfile.path().as_ref());
        set("MLX_JACCL_COORDINATOR", addresses[0].to_string().as_ref());
        // In its mesh, two hosts would send and receive on one connection.
        set("MLX_JACCL_RING", "1".as_ref());

        // SAFETY: the pointer is to a local handle, and the name is a C string. The size is read
        // only from a group that was made.
        unsafe {
            let mut group = mlx_sys::mlx_distributed_group_new();
            if mlx_sys::mlx_distributed_init(&mut group, true, backend.as_ptr()) == 0
                && mlx_sys::mlx_distributed_group_size(group) as usize == addresses.len()
            {
                return Ok(Self(group));
            }
        }
        let hosts = addresses.len();
        let message = format!("MLX could not connect {hosts} hosts with its {backend:?} back end");
        Err(Error::new(ErrorKind::Backend, message))
    }

    /// Returns when the connection to the neighbour `to` has taken all of `bytes`.
    pub fn send(&self, bytes: &[u8], to: usize) -> Result<()> {
        let array = Array::from_slice(bytes, &[array_len(bytes.len())?]);
        // SAFETY: the handles are live.
        let sent = ffi::make_on(&Stream::cpu(), "send", &[&array], |result, stream| unsafe {
            mlx_sys::mlx_distributed_send(result, array.as_ptr(), to as i32, self.0, stream)
        })?;
        Ok(sent.eval()?)
    }

    /// Waits for `len` bytes. MLX polls meanwhile, so call this only when they are on their way.
    pub fn receive(&self, len: usize, from: usize) -> Result<Vec<u8>> {
        let shape = [array_len(len)?];
        let dtype = Dtype::Uint8.into();
        // SAFETY: the handle is live, and the shape comes with its length.
        let array = ffi::make_on(&Stream::cpu(), "recv", &[], |result, stream| unsafe {
            let from = from as i32;
            mlx_sys::mlx_distributed_recv(result, shape.as_ptr(), 1, dtype, from, self.0, stream)
        })?;
        array.eval()?;
        let bytes = array.try_as_slice().map_err(|error| Error::new(ErrorKind::Backend, error))?;
        Ok(bytes.to_vec())
    }
}

fn write_hostfile(addresses: &[SocketAddrV4]) -> std::io::Result<NamedTempFile> {
    let hosts = Vec::from_iter(addresses.iter().map(|address| [address.to_string()]));
    let mut file = NamedTempFile::new()?;
    file.write_all(&serde_json::to_vec(&hosts)?)?;
    Ok(file)
}

fn array_len(bytes: usize) -> Result<i32> {
    bytes.try_into().map_err(|_| Error::input(format!("{bytes} bytes are too many for a message")))
}

fn already_joined() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "a process can load a model over several hosts only once, since MLX keeps its connections",
    )
}
