//! The C interface casts these types, so their numbers must be the header's.

use std::mem::offset_of;

use softib_abi::*;
use softib_transport::{
    Access, AsyncEvent, AttributeMask, CompletionFlags, Opcode, QpState, QpType, SendFlags, Sge,
    Status, WindowType,
};
use softib_wire::Mtu;

/// Checks both directions, and that every other code gives `unknown`.
macro_rules! assert_codes {
    ($type:ident, $parse:expr, $unknown:expr, { $($variant:ident = $code:ident,)* }) => {
        for code in 0..256 {
            let named = [$(($code, $type::$variant)),*].into_iter().find(|pair| pair.0 == code);
            assert_eq!($parse(code), named.map(|pair| pair.1).or($unknown));
        }
        $(assert_eq!($type::$variant as u32, $code);)*
    };
}

/// Checks each flag, and that there are no others.
macro_rules! assert_flags {
    ($type:ident { $($flag:ident = $bit:ident,)* }) => {
        $(assert_eq!(u64::from($type::$flag.bits()), u64::from($bit), stringify!($flag));)*
        assert_eq!($($type::$flag)|*, $type::all());
    };
}

#[test]
fn statuses() {
    assert_codes!(Status, |code| Some(Status::from_code(code as u8)), Some(Status::General), {
        Success = IBV_WC_SUCCESS,
        LocalLength = IBV_WC_LOC_LEN_ERR,
        LocalProtection = IBV_WC_LOC_PROT_ERR,
        Flushed = IBV_WC_WR_FLUSH_ERR,
        WindowBind = IBV_WC_MW_BIND_ERR,
        BadResponse = IBV_WC_BAD_RESP_ERR,
        RemoteInvalidRequest = IBV_WC_REM_INV_REQ_ERR,
        RemoteAccess = IBV_WC_REM_ACCESS_ERR,
        RemoteOperation = IBV_WC_REM_OP_ERR,
        RetriesExhausted = IBV_WC_RETRY_EXC_ERR,
        RnrRetriesExhausted = IBV_WC_RNR_RETRY_EXC_ERR,
        LocalQpOperation = IBV_WC_LOC_QP_OP_ERR,
        LocalAccess = IBV_WC_LOC_ACCESS_ERR,
        Fatal = IBV_WC_FATAL_ERR,
        ResponseTimeout = IBV_WC_RESP_TIMEOUT_ERR,
        General = IBV_WC_GENERAL_ERR,
    });
}

#[test]
fn events() {
    assert_codes!(AsyncEvent, AsyncEvent::from_code, None, {
        CqError = IBV_EVENT_CQ_ERR,
        QpFatal = IBV_EVENT_QP_FATAL,
        QpRequestError = IBV_EVENT_QP_REQ_ERR,
        QpAccessError = IBV_EVENT_QP_ACCESS_ERR,
        CommunicationEstablished = IBV_EVENT_COMM_EST,
        SendQueueDrained = IBV_EVENT_SQ_DRAINED,
        DeviceFatal = IBV_EVENT_DEVICE_FATAL,
        PortActive = IBV_EVENT_PORT_ACTIVE,
        PortError = IBV_EVENT_PORT_ERR,
        LidChange = IBV_EVENT_LID_CHANGE,
        PkeyChange = IBV_EVENT_PKEY_CHANGE,
        SmChange = IBV_EVENT_SM_CHANGE,
        ClientReregister = IBV_EVENT_CLIENT_REREGISTER,
        GidChange = IBV_EVENT_GID_CHANGE,
        SrqLimitReached = IBV_EVENT_SRQ_LIMIT_REACHED,
        LastWqeReached = IBV_EVENT_QP_LAST_WQE_REACHED,
    });
}

#[test]
fn opcodes() {
    assert_codes!(Opcode, Opcode::from_code, None, {
        Write = IBV_WR_RDMA_WRITE,
        WriteWithImmediate = IBV_WR_RDMA_WRITE_WITH_IMM,
        Send = IBV_WR_SEND,
        SendWithImmediate = IBV_WR_SEND_WITH_IMM,
        Read = IBV_WR_RDMA_READ,
        CompareSwap = IBV_WR_ATOMIC_CMP_AND_SWP,
        FetchAdd = IBV_WR_ATOMIC_FETCH_AND_ADD,
        LocalInvalidate = IBV_WR_LOCAL_INV,
        BindWindow = IBV_WR_BIND_MW,
        SendWithInvalidate = IBV_WR_SEND_WITH_INV,
        AtomicWrite = IBV_WR_ATOMIC_WRITE,
    });
}

#[test]
fn types_states_and_mtus() {
    assert_codes!(QpType, QpType::from_code, None, {
        Rc = IBV_QPT_RC,
        Uc = IBV_QPT_UC,
        Ud = IBV_QPT_UD,
    });
    assert_codes!(QpState, QpState::from_code, None, {
        Reset = IBV_QPS_RESET,
        Init = IBV_QPS_INIT,
        Rtr = IBV_QPS_RTR,
        Rts = IBV_QPS_RTS,
        Sqd = IBV_QPS_SQD,
        Sqe = IBV_QPS_SQE,
        Err = IBV_QPS_ERR,
    });
    assert_codes!(Mtu, Mtu::from_code, None, {
        Bytes256 = IBV_MTU_256,
        Bytes512 = IBV_MTU_512,
        Bytes1024 = IBV_MTU_1024,
        Bytes2048 = IBV_MTU_2048,
        Bytes4096 = IBV_MTU_4096,
    });
    assert_eq!([WindowType::One as u32, WindowType::Two as u32], [IBV_MW_TYPE_1, IBV_MW_TYPE_2]);
}

#[test]
fn flags() {
    assert_flags!(Access {
        LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE,
        REMOTE_WRITE = IBV_ACCESS_REMOTE_WRITE,
        REMOTE_READ = IBV_ACCESS_REMOTE_READ,
        REMOTE_ATOMIC = IBV_ACCESS_REMOTE_ATOMIC,
        MW_BIND = IBV_ACCESS_MW_BIND,
        ZERO_BASED = IBV_ACCESS_ZERO_BASED,
        ON_DEMAND = IBV_ACCESS_ON_DEMAND,
    });
    assert_flags!(SendFlags {
        FENCE = IBV_SEND_FENCE,
        SIGNALED = IBV_SEND_SIGNALED,
        SOLICITED = IBV_SEND_SOLICITED,
        INLINE = IBV_SEND_INLINE,
    });
    assert_flags!(CompletionFlags {
        GRH = IBV_WC_GRH,
        WITH_IMMEDIATE = IBV_WC_WITH_IMM,
        WITH_INVALIDATE = IBV_WC_WITH_INV,
    });
}

#[test]
fn attribute_masks() {
    assert_flags!(AttributeMask {
        STATE = IBV_QP_STATE,
        CUR_STATE = IBV_QP_CUR_STATE,
        EN_SQD_ASYNC_NOTIFY = IBV_QP_EN_SQD_ASYNC_NOTIFY,
        ACCESS_FLAGS = IBV_QP_ACCESS_FLAGS,
        PKEY_INDEX = IBV_QP_PKEY_INDEX,
        PORT = IBV_QP_PORT,
        QKEY = IBV_QP_QKEY,
        AV = IBV_QP_AV,
        PATH_MTU = IBV_QP_PATH_MTU,
        TIMEOUT = IBV_QP_TIMEOUT,
        RETRY_CNT = IBV_QP_RETRY_CNT,
        RNR_RETRY = IBV_QP_RNR_RETRY,
        RQ_PSN = IBV_QP_RQ_PSN,
        MAX_QP_RD_ATOMIC = IBV_QP_MAX_QP_RD_ATOMIC,
        ALT_PATH = IBV_QP_ALT_PATH,
        MIN_RNR_TIMER = IBV_QP_MIN_RNR_TIMER,
        SQ_PSN = IBV_QP_SQ_PSN,
        MAX_DEST_RD_ATOMIC = IBV_QP_MAX_DEST_RD_ATOMIC,
        PATH_MIG_STATE = IBV_QP_PATH_MIG_STATE,
        CAP = IBV_QP_CAP,
        DEST_QPN = IBV_QP_DEST_QPN,
        RATE_LIMIT = IBV_QP_RATE_LIMIT,
    });
}

#[test]
fn a_scatter_entry_is_laid_out_as_in_c() {
    assert_eq!(size_of::<Sge>(), size_of::<ibv_sge>());
    assert_eq!(
        [offset_of!(Sge, address), offset_of!(Sge, length), offset_of!(Sge, key)],
        [offset_of!(ibv_sge, addr), offset_of!(ibv_sge, length), offset_of!(ibv_sge, lkey)],
    );
}
