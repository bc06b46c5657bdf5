//! What the adapter reports to a program. Discriminants are those of the verbs interface.

use bitflags::bitflags;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Status {
    #[default]
    Success = 0,
    LocalLength = 1,
    LocalQpOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    WindowBind = 6,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetriesExhausted = 12,
    RnrRetriesExhausted = 13,
    Fatal = 19,
    ResponseTimeout = 20,
    General = 21,
}

impl Status {
    /// An unknown code is a general error.
    #[inline]
    pub fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Success,
            1 => Self::LocalLength,
            2 => Self::LocalQpOperation,
            4 => Self::LocalProtection,
            5 => Self::Flushed,
            6 => Self::WindowBind,
            7 => Self::BadResponse,
            8 => Self::LocalAccess,
            9 => Self::RemoteInvalidRequest,
            10 => Self::RemoteAccess,
            11 => Self::RemoteOperation,
            12 => Self::RetriesExhausted,
            13 => Self::RnrRetriesExhausted,
            19 => Self::Fatal,
            20 => Self::ResponseTimeout,
            _ => Self::General,
        }
    }

    /// Its constant, without `IBV_WC_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "SUCCESS",
            Self::LocalLength => "LOC_LEN_ERR",
            Self::LocalQpOperation => "LOC_QP_OP_ERR",
            Self::LocalProtection => "LOC_PROT_ERR",
            Self::Flushed => "WR_FLUSH_ERR",
            Self::WindowBind => "MW_BIND_ERR",
            Self::BadResponse => "BAD_RESP_ERR",
            Self::LocalAccess => "LOC_ACCESS_ERR",
            Self::RemoteInvalidRequest => "REM_INV_REQ_ERR",
            Self::RemoteAccess => "REM_ACCESS_ERR",
            Self::RemoteOperation => "REM_OP_ERR",
            Self::RetriesExhausted => "RETRY_EXC_ERR",
            Self::RnrRetriesExhausted => "RNR_RETRY_EXC_ERR",
            Self::Fatal => "FATAL_ERR",
            Self::ResponseTimeout => "RESP_TIMEOUT_ERR",
            Self::General => "GENERAL_ERR",
        }
    }

    pub fn errors() -> impl Iterator<Item = Self> {
        (1..=Self::General as u8)
            .map(Self::from_code)
            .zip(1..)
            .filter_map(|(status, code)| (status as u8 == code).then_some(status))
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
    PortActive = 9,
    PortError = 10,
    LidChange = 11,
    PkeyChange = 12,
    SmChange = 13,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    ClientReregister = 17,
    GidChange = 18,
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
            Self::PortActive,
            Self::PortError,
            Self::SrqLimitReached,
            Self::LastWqeReached,
            Self::LidChange,
            Self::PkeyChange,
            Self::SmChange,
            Self::ClientReregister,
            Self::GidChange,
        ];
        all.into_iter().find(|event| *event as u32 == code)
    }

    /// Its constant, without `IBV_EVENT_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::CqError => "CQ_ERR",
            Self::QpFatal => "QP_FATAL",
            Self::QpRequestError => "QP_REQ_ERR",
            Self::QpAccessError => "QP_ACCESS_ERR",
            Self::CommunicationEstablished => "COMM_EST",
            Self::SendQueueDrained => "SQ_DRAINED",
            Self::DeviceFatal => "DEVICE_FATAL",
            Self::PortActive => "PORT_ACTIVE",
            Self::PortError => "PORT_ERR",
            Self::SrqLimitReached => "SRQ_LIMIT_REACHED",
            Self::LastWqeReached => "QP_LAST_WQE_REACHED",
            Self::LidChange => "LID_CHANGE",
            Self::PkeyChange => "PKEY_CHANGE",
            Self::SmChange => "SM_CHANGE",
            Self::ClientReregister => "CLIENT_REREGISTER",
            Self::GidChange => "GID_CHANGE",
        }
    }

    pub fn subject(self) -> Subject {
        match self {
            Self::DeviceFatal
            | Self::PortActive
            | Self::PortError
            | Self::LidChange
            | Self::PkeyChange
            | Self::SmChange
            | Self::ClientReregister
            | Self::GidChange => Subject::Device,
            Self::CqError => Subject::Cq,
            Self::SrqLimitReached => Subject::Srq,
            _ => Subject::Qp,
        }
    }
}
