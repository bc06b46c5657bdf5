//! The answer to a call.

use std::os::fd::{AsFd, OwnedFd};

use softib_control::{self as control, Failure, Reply};

/// A reply, and the descriptors that travel with it.
pub struct Answer {
    pub reply: Reply,
    pub descriptors: Vec<OwnedFd>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, descriptors: Vec::new() }
    }
}

impl Answer {
    /// Hands over a copy of a descriptor that the daemon keeps.
    pub fn lending(file: impl AsFd) -> Result<Self, Failure> {
        Ok(Self { reply: Reply::Done, descriptors: vec![file.as_fd().try_clone_to_owned()?] })
    }
}

/// An answer in a file, for what can be far longer than a message.
pub fn in_file(bytes: &[u8]) -> Result<Answer, Failure> {
    Ok(Answer { reply: Reply::Done, descriptors: vec![control::in_file(bytes)?.into()] })
}
