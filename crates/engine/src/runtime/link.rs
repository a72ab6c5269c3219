//! A socket as timely needs it. Its threads panic at any error, and a worker may then panic again while it unwinds, which
//! would end the process. So a link never fails: it fails the run, and shows timely a clean end.

use std::io::{BufReader, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use socket2::Socket;
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::networking::MessageHeader;

use super::crew::lost_peer;
use super::shared::Shared;

/// The header of a message without a body, which is the last.
const END: MessageHeader =
    MessageHeader { channel: 0, source: 0, target_lower: 0, target_upper: 0, length: 0, seqno: 0 };

pub(super) struct Link {
    socket: BufReader<Socket>,
    shared: Arc<Shared>,
    /// One whole message, and how much of it timely has taken. It never sees a part of one that was cut short.
    message: Vec<u8>,
    taken: usize,
    has_ended: bool,
}

impl Link {
    pub fn new(socket: Socket, shared: Arc<Shared>) -> Self {
        Self {
            socket: BufReader::new(socket),
            shared,
            message: Vec::new(),
            taken: 0,
            has_ended: false,
        }
    }

    /// Gives the length of its body.
    fn next_message(&mut self) -> std::io::Result<usize> {
        self.message.resize(END.header_bytes(), 0);
        self.socket.read_exact(&mut self.message)?;
        // The fifth of six big-endian words. Timely parses a header only together with its body.
        let length = self.message[32..40].iter().fold(0, |all, it| all << 8 | u64::from(*it));
        self.message.reserve(length as usize);
        match self.socket.by_ref().take(length).read_to_end(&mut self.message)? {
            read if read as u64 == length => Ok(read),
            _ => Err(std::io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        if self.taken == self.message.len() && !self.has_ended {
            let next = self.next_message();
            (self.taken, self.has_ended) = (0, !matches!(next, Ok(1..)));
            if next.is_err() {
                self.shared.fail(lost_peer("its connection has ended"));
                self.message.clear();
                END.write_to(&mut self.message)?;
            }
        }
        let count = (&self.message[self.taken..]).read(into)?;
        self.taken += count;
        Ok(count)
    }
}

impl Write for Link {
    /// After a failure nothing more is sent, least of all the message that tells of a clean end.
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if !self.shared.has_failed()
            && let Err(error) = self.socket.get_mut().write_all(bytes)
        {
            self.shared.fail(lost_peer(error));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Stream for Link {
    fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self::new(self.socket.get_ref().try_clone()?, self.shared.clone()))
    }

    fn set_nonblocking(&self, _: bool) -> std::io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, how: Shutdown) -> std::io::Result<()> {
        self.socket.get_ref().shutdown(how).or(Ok(()))
    }
}
