//! The names of management classes, methods, attributes and statuses, spelled as rdma-core's are.

use std::ffi::CStr;

use libc::c_char;
use softib_wire::mad::class::{CM, SUBNET, SUBNET_ADMINISTRATION, SUBNET_DIRECTED};

const UNKNOWN: &CStr = c"<unknown>";

/// The name of a management class.
#[unsafe(no_mangle)]
pub extern "C" fn umad_class_str(class: u8) -> *const c_char {
    let name = match class {
        SUBNET | SUBNET_DIRECTED => c"Subn",
        SUBNET_ADMINISTRATION => c"SubnAdm",
        0x04 => c"Perf",
        0x05 => c"BM",
        0x06 => c"DevMgt",
        CM => c"ComMgt",
        0x08 => c"SNMP",
        0x09..=0x0f | 0x30..=0x4f => c"Vendor",
        0x10 => c"DevAdm",
        0x11 => c"BootMgt",
        0x12 => c"BIS",
        0x21 => c"CongestionManagment",
        0x13..=0x20 | 0x22..=0x2f => c"Application",
        _ => UNKNOWN,
    };
    name.as_ptr()
}

/// The name of a class's method.
#[unsafe(no_mangle)]
pub extern "C" fn umad_method_str(class: u8, method: u8) -> *const c_char {
    let name = match (class, method) {
        (_, 0x01) => c"Get",
        (_, 0x02) => c"Set",
        (_, 0x03) => c"Send",
        (_, 0x05) => c"Trap",
        (_, 0x06) => c"Report",
        (_, 0x07) => c"TrapRepress",
        (_, 0x81) => c"GetResp",
        (_, 0x86) => c"ReportResp",
        (SUBNET_ADMINISTRATION, 0x12) => c"GetTable",
        (SUBNET_ADMINISTRATION, 0x13) => c"GetTraceTable",
        (SUBNET_ADMINISTRATION, 0x14) => c"GetMulti",
        (SUBNET_ADMINISTRATION, 0x15) => c"Delete",
        (SUBNET_ADMINISTRATION, 0x92) => c"GetTableResp",
        (SUBNET_ADMINISTRATION, 0x94) => c"GetMultiResp",
        (SUBNET_ADMINISTRATION, 0x95) => c"DeleteResp",
        // rdma-core leaves the bracket open too.
        _ => c"<unknown",
    };
    name.as_ptr()
}

/// The name of a class's attribute.
#[unsafe(no_mangle)]
pub extern "C" fn umad_attribute_str(class: u8, big_endian_id: u16) -> *const c_char {
    let name = match (class, u16::from_be(big_endian_id)) {
        (_, 0x01) => c"Class Port Info",
        (_, 0x02) => c"Notice",
        (_, 0x03) => c"Inform Info",
        (SUBNET | SUBNET_DIRECTED, id) => subnet_attribute(id),
        (SUBNET_ADMINISTRATION, id) => administration_attribute(id),
        (CM, id) => connection_attribute(id),
        _ => UNKNOWN,
    };
    name.as_ptr()
}

/// The common bits of a MAD's status, in words.
#[unsafe(no_mangle)]
pub extern "C" fn umad_common_mad_status_str(big_endian_status: u16) -> *const c_char {
    let status = u16::from_be(big_endian_status);
    let name = match (status >> 2) & 0b111 {
        _ if status & 0b01 != 0 => c"Busy",
        _ if status & 0b10 != 0 => c"Redirection required",
        1 => c"Bad Version",
        2 => c"Method not supported",
        3 => c"Method/Attribute combo not supported",
        7 => c"Invalid attribute/modifier field",
        _ => c"Success",
    };
    name.as_ptr()
}

/// The administrator's bits of a MAD's status, in words.
#[unsafe(no_mangle)]
pub extern "C" fn umad_sa_mad_status_str(big_endian_status: u16) -> *const c_char {
    let name = match u16::from_be(big_endian_status) >> 8 {
        0 => c"Success",
        1 => c"No Resources",
        2 => c"Request Invalid",
        3 => c"No Records",
        4 => c"Too Many Records",
        5 => c"Invalid GID",
        6 => c"Insufficient Components",
        7 => c"Request Denied",
        8 => c"Priority Suggested",
        _ => c"Undefined Error",
    };
    name.as_ptr()
}

fn subnet_attribute(id: u16) -> &'static CStr {
    match id {
        0x10 => c"NodeDescription",
        0x11 => c"NodeInfo",
        0x12 => c"SwitchInfo",
        0x14 => c"GUIDInfo",
        0x15 => c"PortInfo",
        0x16 => c"P_KeyTable",
        0x17 => c"SLtoVLMappingTable",
        0x18 => c"VLArbitrationTable",
        0x19 => c"LinearForwardingTable",
        0x1a => c"RandomForwardingTable",
        0x1b => c"MulticastForwardingTable",
        0x1c => c"LinkSpeedWidthPairsTable",
        0x1d => c"VendorSpecificMadsTable",
        0x1e => c"HierarchyInfo",
        0x20 => c"SMInfo",
        0x30 => c"VendorDiag",
        0x31 => c"LedInfo",
        0x32 => c"CableInfo",
        0x33 => c"PortInfoExtended",
        _ => UNKNOWN,
    }
}

fn administration_attribute(id: u16) -> &'static CStr {
    match id {
        0x11 => c"NodeRecord",
        0x12 => c"PortInfoRecord",
        0x13 => c"SLtoVLMappingTableRecord",
        0x14 => c"SwitchInfoRecord",
        0x15 => c"LinearForwardingTableRecord",
        0x16 => c"RandomForwardingTableRecord",
        0x17 => c"MulticastForwardingTableRecord",
        0x18 => c"SMInfoRecord",
        0x19 => c"LinkSpeedWidthPairsTableRecord",
        0x20 => c"LinkRecord",
        0x30 => c"GuidInfoRecord",
        0x31 => c"ServiceRecord",
        0x33 => c"P_KeyTableRecord",
        0x35 => c"PathRecord",
        0x36 => c"VLArbitrationTableRecord",
        0x38 => c"MCMemberRecord",
        0x39 => c"TraceRecord",
        0x3a => c"MultiPathRecord",
        0x3b => c"ServiceAssociationRecord",
        0x3c => c"HierarchyInfoRecord",
        0x3d => c"CableInfoRecord",
        0x3e => c"PortInfoExtendedRecord",
        0xf3 => c"InformInfoRecord",
        _ => UNKNOWN,
    }
}

fn connection_attribute(id: u16) -> &'static CStr {
    match id {
        0x10 => c"ConnectRequest",
        0x11 => c"MsgRcptAck",
        0x12 => c"ConnectReject",
        0x13 => c"ConnectReply",
        0x14 => c"ReadyToUse",
        0x15 => c"DisconnectRequest",
        0x16 => c"DisconnectReply",
        0x17 => c"ServiceIDResReq",
        0x18 => c"ServiceIDResReqResp",
        0x19 => c"LoadAlternatePath",
        0x1a => c"AlternatePathResponse",
        0x1b => c"SuggestAlternatePath",
        0x1c => c"SuggestPathResponse",
        _ => UNKNOWN,
    }
}
