//! Buffers for text, used again and again so that they are zeroed once and stay in the cache.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

const MAX_SPARES: usize = 16;
const MAX_SPARE_BYTES: usize = 2 << 20;

#[derive(Clone, Default)]
pub struct Spares(Arc<Mutex<Vec<Vec<u8>>>>);

impl Spares {
    pub fn take(&self) -> Block {
        Block {
            buffer: self.0.lock().pop().unwrap_or_default(),
            length: 0,
            home: Some(self.clone()),
        }
    }
}

pub struct Block {
    buffer: Vec<u8>,
    length: usize,
    home: Option<Spares>,
}

impl Block {
    /// Lets `read` append until there are `length` bytes, or it gives none.
    pub fn fill<E>(
        &mut self,
        length: usize,
        mut read: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        while self.length < length {
            if self.length == self.buffer.len() {
                // In steps, so that a small file doesn't pay for a large buffer.
                let size = (self.length * 4).max(16 << 10).min(length);
                self.buffer.reserve_exact(size - self.length);
                self.buffer.resize(size, 0);
            }
            let end = self.buffer.len().min(length);
            match read(&mut self.buffer[self.length..end])? {
                0 => break,
                count => self.length += count,
            }
        }
        Ok(())
    }

    /// The first `length` bytes. A few are copied out, so that they don't hold on to the buffer.
    pub fn keep(mut self, length: usize) -> Self {
        if length < self.buffer.len() / 4 {
            return Self { buffer: self[..length].to_vec(), length, home: None };
        }
        self.length = length;
        self
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            let mut spares = home.0.lock();
            if spares.len() < MAX_SPARES && self.buffer.len() <= MAX_SPARE_BYTES {
                spares.push(std::mem::take(&mut self.buffer));
            }
        }
    }
}
