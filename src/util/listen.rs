//! Opens a TCP listener.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpSocket};
use tracing::info;

use super::problem::Problem;

/// The default of 128 drops connections in a burst.
const BACKLOG: u32 = 1024;

/// `key` is the setting that gave the address. Also returns the address that was bound.
pub fn listen(key: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr), Problem> {
    let bind = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    let (listener, bound) = bind().map_err(|error: std::io::Error| {
        let cause = format!("cannot listen on {address}: {error}");
        Problem::new(cause, format!("Give `{key}` a free address."))
    })?;
    info!(address = %bound, "{key} is open");
    Ok((listener, bound))
}
