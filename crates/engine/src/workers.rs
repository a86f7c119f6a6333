//! The decoding threads. They share each job's chunks, so one hot partition uses every core, and no job waits for
//! another, so a slow partition delays only itself.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ropeway_core::{Decoder, DecoderFactory};

/// Jobs run oldest first until one has had this much time, which a full slice of ordinary messages does not need.
const GRACE: Duration = Duration::from_millis(50);
/// After that it goes back in line by this many times what it uses: it keeps a sixteenth of a core while others wait.
const PENALTY: u32 = 16;

pub trait Job: Send + Sync {
    /// At least one.
    fn chunks(&self) -> usize;

    /// Called once for each chunk, starting in order. Returns whether the chunks not yet started have nothing to do.
    fn run(&self, chunk: usize, decoder: &mut dyn Decoder) -> bool;
}

/// The threads end when this is dropped.
pub struct Workers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: Vec<Waiting>,
    closed: bool,
}

struct Waiting {
    job: Arc<dyn Job>,
    next_chunk: usize,
    submitted: Instant,
    spent: Duration,
}

impl Workers {
    pub fn start(count: usize, decoders: &DecoderFactory) -> Self {
        let shared = Arc::new(Shared::default());
        for _ in 0..count.max(1) {
            let (shared, decoders) = (shared.clone(), decoders.clone());
            thread::Builder::new()
                .name("decode".into())
                .spawn(move || shared.work(decoders().as_mut()))
                .expect("cannot start a worker thread");
        }
        Self(shared)
    }

    pub fn submit(&self, job: Arc<dyn Job>) {
        let chunks = job.chunks();
        let waiting = Waiting { job, next_chunk: 0, submitted: Instant::now(), spent: Duration::ZERO };
        self.0.queue.lock().waiting.push(waiting);
        if chunks == 1 {
            self.0.changed.notify_one();
        } else {
            self.0.changed.notify_all();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.queue.lock().closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn work(&self, decoder: &mut dyn Decoder) {
        let mut queue = self.queue.lock();
        while !queue.closed {
            let Some((job, chunk)) = queue.take() else {
                self.changed.wait(&mut queue);
                continue;
            };
            let started = Instant::now();
            let is_spent = MutexGuard::unlocked(&mut queue, || job.run(chunk, decoder));
            let Some(index) = queue.waiting.iter().position(|waiting| Arc::ptr_eq(&waiting.job, &job)) else {
                continue;
            };
            if is_spent {
                // Back in line, it would sit on what it has decoded, which no budget sees until it ends.
                let rest = queue.waiting.swap_remove(index).next_chunk..job.chunks();
                MutexGuard::unlocked(&mut queue, || rest.for_each(|chunk| _ = job.run(chunk, decoder)));
            } else {
                queue.waiting[index].spent += started.elapsed();
            }
        }
    }
}

impl Queue {
    fn take(&mut self) -> Option<(Arc<dyn Job>, usize)> {
        let (index, waiting) = (self.waiting.iter_mut().enumerate())
            .min_by_key(|(_, waiting)| waiting.submitted + waiting.spent.saturating_sub(GRACE) * PENALTY)?;
        let taken = (waiting.job.clone(), waiting.next_chunk);
        waiting.next_chunk += 1;
        if waiting.next_chunk == waiting.job.chunks() {
            self.waiting.swap_remove(index);
        }
        Some(taken)
    }
}
