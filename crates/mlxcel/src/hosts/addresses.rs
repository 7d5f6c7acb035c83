//! The addresses of the hosts, and this process's place among them.

use std::net::{SocketAddr, SocketAddrV4, ToSocketAddrs};

use mlxcel_core::{Error, Result};

const MAX_HOSTS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Hosts {
    /// The addresses as the user typed them.
    pub names: Vec<String>,
    pub addresses: Vec<SocketAddrV4>,
    pub rank: usize,
}

impl Hosts {
    pub fn resolve(names: &[String], rank: usize) -> Result<Self> {
        let names = Vec::from_iter(names.iter().map(|name| name.trim().to_owned()));
        let count = names.len();
        if !(2..=MAX_HOSTS).contains(&count) {
            return Err(Error::input(format!(
                "--hosts takes 2 to {MAX_HOSTS} addresses, the first host's own first, and has {count}"
            )));
        }
        if rank >= count {
            return Err(Error::input(format!(
                "the rank is {rank}, but the workers among {count} hosts are 1 to {}",
                count - 1
            )));
        }
        let mut addresses = Vec::new();
        for name in &names {
            let address = resolve(name)
                .map_err(|complaint| Error::input(format!("the host {name:?} {complaint}")))?;
            if addresses.contains(&address) {
                return Err(Error::input(format!("--hosts names {address} twice")));
            }
            addresses.push(address);
        }
        Ok(Self { names, addresses, rank })
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    pub fn next(&self) -> usize {
        (self.rank + 1) % self.count()
    }

    pub fn previous(&self) -> usize {
        (self.rank + self.count() - 1) % self.count()
    }

    /// Names a host in messages.
    pub fn describe(&self, rank: usize) -> String {
        format!("host {rank} ({})", self.names[rank])
    }
}

fn resolve(name: &str) -> Result<SocketAddrV4, String> {
    let mut found = name.to_socket_addrs().map_err(|error| {
        format!("is not an address and a port, such as 192.168.0.2:5000: {error}")
    })?;
    let address = found.find_map(|address| match address {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    });
    match address {
        None => Err("has no IPv4 address, which MLX needs".into()),
        Some(address) if address.ip().is_unspecified() => {
            Err("would listen on every network; name the address that the others reach".into())
        }
        Some(address) if address.port() == 0 => Err("needs a port that the others know".into()),
        Some(address) => Ok(address),
    }
}
