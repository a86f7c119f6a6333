//! The file operations that the log needs, as traits so that tests can put a faulty disk beneath it.

use std::{
    fs, io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

/// Positions, lengths and addresses of [`Access::Direct`] writes are multiples of this.
pub const PAGE: usize = 4096;

pub trait Disk {
    /// Creates the directory if need be, and locks it. [`io::ErrorKind::WouldBlock`] if it is locked already.
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Directory>>;
}

/// Creations, renames and removals are durable only after [`Directory::sync`].
pub trait Directory: Send + Sync {
    /// Each file's name and length.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn free_bytes(&self) -> io::Result<u64>;
    fn unlock(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Creates the file if need be, and keeps what it holds.
    Write,
    /// As `Write`, in whole pages that bypass the page cache: filling it costs ten times the CPU of the write itself.
    Direct,
}

/// Writes and lengths are durable only after [`File::sync`].
pub trait File: Send {
    /// Reads less than `buffer` only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    fn set_len(&self, length: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Makes the next reads come from the disk.
    fn forget_cache(&self) -> io::Result<()>;
    /// A hint that these bytes are about to be read.
    fn prefetch(&self, _bytes: Range<usize>) {}
}

impl dyn Directory {
    /// `None` if there is no such file.
    pub(crate) fn open_existing(&self, name: &str) -> io::Result<Option<Box<dyn File>>> {
        unless_absent(self.open(name, Access::Read))
    }

    /// Up to `length` bytes; none if there is no such file.
    pub(crate) fn read(&self, name: &str, position: u64, length: usize) -> io::Result<Vec<u8>> {
        let Some(file) = self.open_existing(name)? else { return Ok(Vec::new()) };
        let mut bytes = vec![0; length];
        let read = file.read_at(&mut bytes, position)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// Overwrites in place, which needs no free space unless the file grows, and syncs the file.
    pub(crate) fn overwrite(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let file = self.open(name, Access::Write)?;
        file.write_at(bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        file.sync()
    }
}

pub(crate) fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// A reusable buffer for [`Access::Direct`] writes.
#[derive(Default)]
pub(crate) struct Pages(Vec<u8>);

impl Pages {
    /// `length` aligned bytes, holding anything.
    pub fn take(&mut self, length: usize) -> &mut [u8] {
        if self.0.len() < length + PAGE {
            self.0 = vec![0; length + length / 2 + PAGE];
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % PAGE;
        &mut self.0[start..start + length]
    }
}

pub(crate) struct RealDisk;

struct RealDirectory {
    path: PathBuf,
    handle: fs::File,
}

impl Disk for RealDisk {
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Directory>> {
        let path = std::path::absolute(path)?;
        let created = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        fs::create_dir_all(&path)?;
        // One more than was created here, since the caller may have just made the data directory.
        for parent in path.ancestors().skip(1).take(created + 1) {
            match fs::File::open(parent) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                parent => parent?.sync_all()?,
            }
        }
        let handle = fs::File::open(&path)?;
        handle.try_lock()?;
        Ok(Box::new(RealDirectory { path, handle }))
    }
}

impl Directory for RealDirectory {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.path)?.map(describe).collect()
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        let writes = access != Access::Read;
        let file = fs::File::options().read(true).write(writes).create(writes).open(self.path.join(name))?;
        #[cfg(target_os = "linux")]
        if access == Access::Direct {
            // A file system without direct I/O refuses, and takes the same writes through its cache.
            let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT);
        }
        Ok(Box::new(file))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.handle)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    fn unlock(&self) -> io::Result<()> {
        self.handle.unlock()
    }
}

impl File for fs::File {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match FileExt::read_at(self, &mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        fs::File::set_len(self, length)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn forget_cache(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed)?;
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn prefetch(&self, bytes: Range<usize>) {
        let length = std::num::NonZero::new(bytes.len() as u64);
        let _ = rustix::fs::fadvise(self, bytes.start as u64, length, rustix::fs::Advice::WillNeed);
    }
}
