//! Devices that are started ahead of need. The kernel fixes a device's size when it starts, so spares are kept in the
//! sizes that were last asked for. None comes back: a used device has its disk's data in the page cache.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::{io, thread};

use super::device::{Device, Workshop};

const SPARES_OF_A_SIZE: usize = 4;
const MAX_SPARES: usize = 8;

/// With their sizes, the oldest first.
type Spares = Mutex<VecDeque<(u64, Arc<Device>)>>;

pub struct Pool {
    workshop: Arc<Workshop>,
    spares: Arc<Spares>,
    wanted_sizes: mpsc::Sender<u64>,
}

impl Pool {
    pub fn new(workshop: Arc<Workshop>) -> io::Result<Self> {
        let (wanted_sizes, sizes) = mpsc::channel();
        let pool = Self { workshop: workshop.clone(), spares: Arc::default(), wanted_sizes };
        let spares = pool.spares.clone();
        let refill = move || sizes.into_iter().for_each(|bytes| refill(&workshop, &spares, bytes));
        thread::Builder::new().name("ublk-pool".into()).spawn(refill)?;
        Ok(pool)
    }

    pub fn take(&self, bytes: u64) -> io::Result<Arc<Device>> {
        let spare = {
            let mut spares = self.spares.lock().unwrap();
            spares.iter().position(|&(size, _)| size == bytes).and_then(|index| spares.remove(index))
        };
        let device = spare.map_or_else(|| Device::create(&self.workshop, bytes), |(_, device)| Ok(device))?;
        let _ = self.wanted_sizes.send(bytes);
        Ok(device)
    }
}

fn refill(workshop: &Workshop, spares: &Spares, bytes: u64) {
    while spares.lock().unwrap().iter().filter(|&&(size, _)| size == bytes).count() < SPARES_OF_A_SIZE {
        // An open that finds no spare reports why.
        let Ok(device) = Device::create(workshop, bytes) else { return };
        let mut spares = spares.lock().unwrap();
        spares.push_back((bytes, device));
        if spares.len() > MAX_SPARES
            && let Some((_, oldest)) = spares.pop_front()
        {
            oldest.remove();
        }
    }
}
