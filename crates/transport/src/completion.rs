//! What the adapter reports to a program. Discriminants are those of the verbs interface.

use bitflags::bitflags;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Success = 0,
    LocalLength = 1,
    LocalProtection = 4,
    Flushed = 5,
    WindowBind = 6,
    BadResponse = 7,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetriesExhausted = 12,
    RnrRetriesExhausted = 13,
    General = 21,
}

impl Status {
    /// An unknown code is a general error.
    #[inline]
    pub fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Success,
            1 => Self::LocalLength,
            4 => Self::LocalProtection,
            5 => Self::Flushed,
            6 => Self::WindowBind,
            7 => Self::BadResponse,
            9 => Self::RemoteInvalidRequest,
            10 => Self::RemoteAccess,
            11 => Self::RemoteOperation,
            12 => Self::RetriesExhausted,
            13 => Self::RnrRetriesExhausted,
            _ => Self::General,
        }
    }
}

bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        const GRH = 1;
        const WITH_IMMEDIATE = 1 << 1;
        const WITH_INVALIDATE = 1 << 3;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AsyncEvent {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SendQueueDrained = 5,
    DeviceFatal = 8,
    SrqLimitReached = 15,
    LastWqeReached = 16,
}

/// The kind of object that an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Device,
    Cq,
    Srq,
    Qp,
}

impl AsyncEvent {
    pub fn from_code(code: u32) -> Option<Self> {
        let all = [
            Self::CqError,
            Self::QpFatal,
            Self::QpRequestError,
            Self::QpAccessError,
            Self::CommunicationEstablished,
            Self::SendQueueDrained,
            Self::DeviceFatal,
            Self::SrqLimitReached,
            Self::LastWqeReached,
        ];
        all.into_iter().find(|event| *event as u32 == code)
    }

    pub fn subject(self) -> Subject {
        match self {
            Self::DeviceFatal => Subject::Device,
            Self::CqError => Subject::Cq,
            Self::SrqLimitReached => Subject::Srq,
            _ => Subject::Qp,
        }
    }
}
