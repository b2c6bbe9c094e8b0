//! Loopback ports that no other test, in this process or another, will be given.

use std::{fs::File, net::TcpListener};

use super::tools::try_lock;

/// Ten consecutive free ports, reserved until dropped.
///
/// They lie below the range that the kernel hands to outgoing connections, so they stay free
/// while a server restarts. `tests/brokers` takes the same locks.
pub struct Ports {
    first: u16,
    _lock: File,
}

impl Ports {
    const COUNT: u16 = 10;

    pub fn reserve() -> Self {
        std::iter::repeat_with(|| 20_000 + fastrand::u16(..1200) * Self::COUNT)
            .take(10_000)
            .find_map(|first| {
                let _lock = try_lock(&format!("ports/{first}"))?;
                (first..first + Self::COUNT)
                    .all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
                    .then_some(Self { first, _lock })
            })
            .expect("no free ports between 20000 and 32000")
    }

    pub fn get(&self, index: u16) -> u16 {
        assert!(index < Self::COUNT, "only {} ports are reserved", Self::COUNT);
        self.first + index
    }
}

/// One port, reserved until this process ends.
pub fn free_port() -> u16 {
    static UNUSED: parking_lot::Mutex<std::ops::Range<u16>> = parking_lot::Mutex::new(0..0);
    let mut unused = UNUSED.lock();
    if unused.is_empty() {
        let first = Box::leak(Box::new(Ports::reserve())).first;
        *unused = first..first + Ports::COUNT;
    }
    unused.next().unwrap()
}
