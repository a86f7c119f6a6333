//! A disk in memory, holding one log, that loses power, fails and fills on demand.
//!
//! At a power loss each unsynced directory change, length change and 512-byte sector is kept or lost by itself, so
//! writes are torn and reordered. After a failed sync the data reads back as written but may never reach the disk, as
//! on Linux.

use std::{collections::BTreeMap, io, path::Path, sync::Arc};

use fastrand::Rng;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::disk::{Access, Directory, Disk, File, PAGE};

const SECTOR: usize = 512;

/// Clones are the same disk. Pass it to [`crate::EmbeddedLog::open_on`].
#[derive(Clone)]
pub struct FaultyDisk(Arc<Mutex<Machine>>);

impl FaultyDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine { rng: Rng::with_seed(seed), ..Machine::default() })))
    }

    /// Loses power now. Whatever is open fails from here on, and the log can be opened again at once.
    pub fn lose_power(&self) {
        self.0.lock().lose_power();
    }

    /// Loses power instead of making a change or sync, once `operations` more have been made.
    pub fn lose_power_after(&self, operations: u64) {
        self.0.lock().power_lasts = Some(operations);
    }

    pub fn power_losses(&self) -> u64 {
        self.0.lock().boot
    }

    /// Ends the process but not the machine: whatever is open fails from here on, and unsynced changes stay unsynced.
    pub fn kill(&self) {
        self.0.lock().end_process();
    }

    /// Fails the next `count` syncs.
    pub fn fail_syncs(&self, count: u64) {
        self.0.lock().failing_syncs = count;
    }

    pub fn fail_reads(&self, failing: bool) {
        self.0.lock().failing_reads = failing;
    }

    /// Makes syncs succeed without doing anything, to show that a test notices.
    pub fn ignore_syncs(&self) {
        self.0.lock().ignoring_syncs = true;
    }

    /// Refuses to let the files grow beyond `bytes` in all; `None` lifts the limit.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.lock().capacity = bytes;
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.lock().used_bytes()
    }
}

type Names = BTreeMap<String, Arc<Mutex<Content>>>;

#[derive(Default)]
struct Machine {
    rng: Rng,
    names: Names,
    durable_names: Names,
    unsynced_names: Vec<NameChange>,
    boot: u64,
    process: u64,
    locked: bool,
    power_lasts: Option<u64>,
    failing_syncs: u64,
    failing_reads: bool,
    ignoring_syncs: bool,
    capacity: Option<u64>,
}

/// A creation, a removal or, with both, a rename.
struct NameChange {
    removed: Option<String>,
    added: Option<(String, Arc<Mutex<Content>>)>,
}

#[derive(Default)]
struct Content {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write { position: usize, bytes: Vec<u8> },
    Length(usize),
}

impl Machine {
    fn lose_power(&mut self) {
        for change in std::mem::take(&mut self.unsynced_names) {
            if self.rng.bool() {
                change.apply(&mut self.durable_names);
            }
        }
        self.names = self.durable_names.clone();
        for content in self.names.values() {
            let mut content = content.lock();
            content.keep_some(&mut self.rng);
            content.cached = content.durable.clone();
        }
        self.boot += 1;
        self.power_lasts = None;
        self.end_process();
    }

    fn end_process(&mut self) {
        self.process += 1;
        self.locked = false;
    }

    fn change_names(&mut self, change: NameChange) {
        change.apply(&mut self.names);
        self.unsynced_names.push(change);
    }

    fn content(&self, name: &str) -> io::Result<Arc<Mutex<Content>>> {
        self.names.get(name).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn used_bytes(&self) -> u64 {
        self.names.values().map(|content| content.lock().cached.len() as u64).sum()
    }

    fn free_bytes(&self) -> u64 {
        self.capacity.map_or(1 << 40, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    /// Whether the sync is to take effect.
    fn sync(&mut self) -> io::Result<bool> {
        if self.failing_syncs > 0 {
            self.failing_syncs -= 1;
            return Err(io::Error::other("simulated sync failure"));
        }
        Ok(!self.ignoring_syncs)
    }
}

impl NameChange {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.removed {
            names.remove(name);
        }
        if let Some((name, content)) = &self.added {
            names.retain(|_, other| !Arc::ptr_eq(other, content));
            names.insert(name.clone(), content.clone());
        }
    }
}

impl Content {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.cached);
        self.unsynced.push(change);
    }

    fn keep_some(&mut self, rng: &mut Rng) {
        let percent = [0, 50, 95, 100][rng.usize(..4)];
        for change in std::mem::take(&mut self.unsynced) {
            match change {
                Change::Write { position, bytes } => {
                    for (sector, position) in bytes.chunks(SECTOR).zip((position..).step_by(SECTOR)) {
                        if rng.u8(..100) < percent {
                            write(&mut self.durable, position, sector);
                        } else if rng.u8(..100) < percent / 4 {
                            write(&mut self.durable, position, &sector[..rng.usize(..sector.len())]);
                        }
                    }
                }
                Change::Length(_) if rng.u8(..100) < percent => change.apply(&mut self.durable),
                Change::Length(_) => {}
            }
        }
    }
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Write { position, bytes } => write(file, *position, bytes),
            Self::Length(length) => resize(file, *length),
        }
    }
}

fn write(file: &mut Vec<u8>, position: usize, bytes: &[u8]) {
    resize(file, file.len().max(position + bytes.len()));
    file[position..][..bytes.len()].copy_from_slice(bytes);
}

/// `Vec::resize` goes byte by byte in a debug build.
fn resize(file: &mut Vec<u8>, length: usize) {
    file.truncate(length);
    file.extend_from_slice(&vec![0; length - file.len()]);
}

/// One process's way to the disk.
#[derive(Clone)]
struct Session {
    disk: FaultyDisk,
    process: u64,
}

/// Holds the lock on the directory until it is dropped.
struct Locked(Session);

struct OpenFile {
    session: Session,
    content: Arc<Mutex<Content>>,
    access: Access,
}

impl Session {
    fn look(&self) -> io::Result<MappedMutexGuard<'_, Machine>> {
        MutexGuard::try_map(self.disk.0.lock(), |machine| (machine.process == self.process).then_some(machine))
            .map_err(|_| io::Error::other("simulated crash"))
    }

    fn operate(&self) -> io::Result<MappedMutexGuard<'_, Machine>> {
        let mut machine = self.look()?;
        match &mut machine.power_lasts {
            Some(0) => {
                machine.lose_power();
                return Err(io::Error::other("simulated power loss"));
            }
            Some(operations) => *operations -= 1,
            None => {}
        }
        Ok(machine)
    }
}

impl Disk for FaultyDisk {
    fn lock(&self, _: &Path) -> io::Result<Box<dyn Directory>> {
        let mut machine = self.0.lock();
        if std::mem::replace(&mut machine.locked, true) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(Locked(Session { disk: self.clone(), process: machine.process })))
    }
}

impl Directory for Locked {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let machine = self.0.look()?;
        Ok(machine.names.iter().map(|(name, content)| (name.clone(), content.lock().cached.len() as u64)).collect())
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let mut machine = if access == Access::Read { self.0.look() } else { self.0.operate() }?;
        if access != Access::Read && !machine.names.contains_key(name) {
            machine.change_names(NameChange { removed: None, added: Some((name.into(), Arc::default())) });
        }
        Ok(Box::new(OpenFile { session: self.0.clone(), content: machine.content(name)?, access }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.0.operate()?;
        let added = Some((to.into(), machine.content(from)?));
        machine.change_names(NameChange { removed: Some(from.into()), added });
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.0.operate()?;
        machine.content(name)?;
        machine.change_names(NameChange { removed: Some(name.into()), added: None });
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.0.operate()?;
        if machine.sync()? {
            machine.durable_names = machine.names.clone();
            machine.unsynced_names.clear();
        }
        Ok(())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(self.0.look()?.free_bytes())
    }

    fn unlock(&self) -> io::Result<()> {
        self.0.look().map(|mut machine| machine.end_process())
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.unlock();
    }
}

impl File for OpenFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        if self.session.look()?.failing_reads {
            return Err(io::Error::other("simulated read failure"));
        }
        let content = self.content.lock();
        io::Read::read(&mut content.cached.get(position as usize..).unwrap_or_default(), buffer)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let position = position as usize;
        if self.access == Access::Direct && [position, bytes.len(), bytes.as_ptr().addr()].iter().any(|n| n % PAGE != 0)
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let machine = self.session.operate()?;
        let free = machine.free_bytes() as usize;
        let mut content = self.content.lock();
        let fitting = bytes.len().min((content.cached.len() + free).saturating_sub(position));
        if fitting > 0 {
            content.change(Change::Write { position, bytes: bytes[..fitting].to_vec() });
        }
        if fitting < bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.session.operate().map(|_machine| self.content.lock().change(Change::Length(length as usize)))
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.session.operate()?;
        let mut content = self.content.lock();
        if machine.sync().inspect_err(|_| content.keep_some(&mut machine.rng))? {
            std::mem::take(&mut content.unsynced).iter().for_each(|change| change.apply(&mut content.durable));
        }
        Ok(())
    }

    fn forget_cache(&self) -> io::Result<()> {
        let _machine = self.session.look()?;
        let content = &mut *self.content.lock();
        content.cached.clone_from(&content.durable);
        content.unsynced.iter().for_each(|change| change.apply(&mut content.cached));
        Ok(())
    }
}
