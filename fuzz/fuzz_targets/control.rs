//! What programs, the daemon and the command send each other: calls, replies, events, records in
//! shared memory and journals. What decodes must survive a round trip, and hold only values that
//! its types allow.

#![no_main]

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use softib_adapter::fabric::{CqConfig, MemberConfig, QpConfig, Step};
use softib_checker::Journals;
use softib_control::{
    Call, CmEvent, FabricStatus, Failure, Hello, Reply, TraceLog, decode_async_event,
    encode_async_event,
};
use softib_fuzz::in_proportion;
use softib_wire::Psn;

/// A length that is announced must not be allocated before its items have come.
const FACTOR: usize = 1024;

fn decode<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
    let value: T = in_proportion(bytes, FACTOR, || postcard::from_bytes(bytes)).ok()?;
    let again: T = postcard::from_bytes(&postcard::to_allocvec(&value).unwrap()).unwrap();
    assert_eq!(format!("{again:?}"), format!("{value:?}"));
    Some(value)
}

fn check_call(call: Call) {
    match call {
        Call::Provoke { faults, .. } | Call::Join(Hello { faults, .. }) => {
            assert!(faults.iter().all(|fault| !fault.to_string().is_empty()));
        }
        Call::ModifyQp { change, .. } => {
            for psn in [change.attributes.sq_psn, change.attributes.rq_psn] {
                assert_eq!(psn, Psn::new(psn.value()));
            }
        }
        _ => {}
    }
}

fn check_cm_event(bytes: &[u8]) {
    if let Some(mut cm_event) = decode::<CmEvent>(&bytes[..bytes.len().min(CmEvent::LENGTH)]) {
        let again = CmEvent::decode(&cm_event.encode()).unwrap();
        assert_eq!(format!("{again:?}"), format!("{cm_event:?}"));
    }
}

/// However a journal is cut into reads, it has the same records.
fn check_journal(bytes: &[u8], cut: usize) {
    let whole = in_proportion(bytes, FACTOR, || Journals::take_records(&mut bytes.to_vec()));
    let (mut unread, mut records) = (Vec::new(), Vec::new());
    for piece in bytes.chunks(cut + 1) {
        unread.extend(piece);
        records.extend(Journals::take_records(&mut unread));
    }
    assert_eq!(format!("{records:?}"), format!("{whole:?}"));
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, bytes @ ..] = data else { return };
    match choice & 0xf {
        0 => _ = decode::<Result<Reply, Failure>>(bytes),
        1 => _ = decode::<FabricStatus>(bytes),
        2 => _ = decode::<TraceLog>(bytes),
        3 => _ = decode::<QpConfig>(bytes),
        4 => _ = decode::<CqConfig>(bytes),
        5 => _ = decode::<MemberConfig>(bytes),
        6 => _ = decode::<Step>(bytes),
        7 => check_cm_event(bytes),
        8 => check_journal(bytes, usize::from(choice >> 4)),
        9 => {
            let token = bytes.first_chunk().copied().map_or(0, u64::from_le_bytes);
            if let Some((event, handle)) = decode_async_event(token) {
                assert_eq!(encode_async_event(event, handle), token);
            }
        }
        _ => decode(bytes).into_iter().for_each(check_call),
    }
});
