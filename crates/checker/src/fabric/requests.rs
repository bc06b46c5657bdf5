//! `modified-while-posted`, `unmapped-while-registered` and `failed-request`.

use softib_transport::{Sge, Status};

use super::{EarlySend, connection};
use crate::{Finding, Request, Rule, Severity, Site};

/// The finding for a request whose bytes are not those that were posted.
pub fn modified(request: Request, list: &[Sge]) -> Finding {
    let message = format!(
        "the {} bytes at {:#x} changed after {} wr_id {} was posted on QP {:#x}, and before the adapter read them",
        Sge::total_length(list),
        list.first().map_or(0, |sge| sge.address),
        request.opcode.name(),
        request.wr_id,
        request.qpn,
    );
    Finding::new(Rule::ModifiedWhilePosted, message)
        .about_qp(request.qpn)
        .at("posted", request.posted)
}

/// The finding for a key that was used after its memory was unmapped.
pub fn unmapped(
    address: u64,
    unmapped: Site,
    region: Option<(u32, Site)>,
    request: Option<Request>,
) -> Finding {
    let (region, registered) = match region {
        Some((key, registered)) => (format!("MR {key:#x}"), registered),
        None => ("a region".into(), Site::UNKNOWN),
    };
    let (user, posted) = match request {
        Some(Request { qpn, wr_id, opcode, posted }) => {
            (format!("{} wr_id {wr_id} of QP {qpn:#x}", opcode.name()), posted)
        }
        None => ("a request".into(), Site::UNKNOWN),
    };
    let message = format!(
        "{user} used {region} after its memory at {address:#x} was unmapped: it reached the old pages, not what is mapped there now"
    );
    Finding::new(Rule::UnmappedWhileRegistered, message)
        .about(region)
        .at("unmapped", unmapped)
        .at("posted", posted)
        .at("registered", registered)
}

/// Reports an error completion, unless it was asked for or `peer-not-ready` explains it.
pub fn failed(
    request: Request,
    status: Status,
    cause: &str,
    is_injected: bool,
    early: Option<&EarlySend>,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(early.map(connection::peer_not_ready));
    let is_explained = status == Status::RetriesExhausted
        && findings.iter().any(|finding| finding.severity == Severity::Error);
    if !is_explained && !is_injected {
        let message = format!("{request} failed with {}: {cause}", status.name());
        let finding = Finding::new(Rule::FailedRequest, message)
            .with_variant(status.name())
            .about_qp(request.qpn)
            .at("posted", request.posted);
        findings.push(finding);
    }
    findings
}
