//! XRC domains, the QPs that receive for them, and the proxies of their SRQs.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use softib_abi::*;
use softib_adapter::fabric::{Capacities, Xrc};
use softib_adapter::member::{CompletionQueue, QueuePair, ReceiveQueue, Session};
use softib_control::{Call, CqRequest, Failure, QpRequest};
use softib_transport::QpType;

use super::device::Context;
use super::object::{Object, State, Users};
use super::qp::{Maker, Qp};
use super::{argument, errno_of, null_on_failure, require};

pub struct Xrcd {
    /// A target is an RC QP to the daemon, and so needs a PD and a CQ.
    pd: u32,
    cq: Arc<CompletionQueue>,
    stand_in: Arc<QueuePair>,
    users: Users,
    /// Keeps the file's inode number, which names the domain, from going to another file.
    _file: Option<OwnedFd>,
}

/// A handle on a target: the opening of the domain that holds it.
pub struct Hold {
    pub opening: u32,
    _domain: Arc<()>,
}

pub struct SrqProxy {
    pub qp: Arc<QueuePair>,
    _domain: Arc<()>,
}

impl State for Xrcd {
    type Public = ibv_xrcd;
    const NAME: &str = "XRC domain";

    fn handle(_public: &ibv_xrcd) -> Option<u32> {
        None
    }

    fn orphan(&self, _handle: u32) {
        self.cq.detach_all();
    }
}

/// The state of a target, which is the daemon's QP.
pub fn state_of(session: &Session, qpn: u32) -> u32 {
    let config = session.fabric.qp_config(qpn).and_then(|(config, _)| config);
    config.map_or(IBV_QPS_UNKNOWN, |config| config.qp.state() as u32)
}

fn without_queues(pd: u32, cq: u32, role: Xrc) -> QpRequest {
    QpRequest {
        pd,
        qp_type: QpType::Rc,
        send_cq: cq,
        receive_cq: cq,
        srq: None,
        capacities: Capacities::default(),
        xrc: Some(role),
    }
}

fn open_own(
    session: &'static Session,
    request: QpRequest,
    cq: &Arc<CompletionQueue>,
    srq: Option<Arc<ReceiveQueue>>,
) -> Result<Arc<QueuePair>, Failure> {
    let number = session.create(&Call::CreateQp(request))?;
    Ok(QueuePair::open(session, number, request, [cq.clone(), cq.clone()], srq)?.0)
}

/// Closing a duplicate would drop the program's record locks; closing this does not.
fn hold_inode(fd: c_int) -> Option<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::open(format!("/proc/self/fd/{fd}"), flags, Mode::empty()).ok()
}

pub unsafe extern "C" fn open_xrcd(
    pointer: *mut ibv_context,
    init: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    null_on_failure(verb!(ibv_open_xrcd), || {
        // SAFETY: the caller passes valid attributes.
        let (context, ibv_xrcd_init_attr { comp_mask, fd, oflags }) =
            (Context::live(pointer)?, *unsafe { argument(init) }?);
        let session = context.attachment.session;
        require(
            comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            "comp_mask must name fd and oflags",
        )?;
        // SAFETY: it is only looked at, and a number that is not open gives EBADF.
        let file = (fd != -1)
            .then(|| rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }))
            .transpose()?;
        let (file, may_create, must_create) = (
            file.map(|file| (file.st_dev, file.st_ino)),
            oflags & libc::O_CREAT != 0 || fd == -1,
            oflags & libc::O_EXCL != 0,
        );

        let mut undo = Vec::new();
        let mut open = || {
            let pd = session.create(&Call::AllocatePd { context: context.handle })?;
            undo.push(Call::DeallocatePd { pd });
            let cq = CompletionQueue::create(
                session,
                CqRequest { context: context.handle, depth: 1, channel: None, timestamps: false },
            )?;
            undo.push(Call::DestroyCq { cq: cq.handle });
            let opening = session.create(&Call::OpenXrcDomain {
                pd,
                cq: cq.handle,
                file,
                may_create,
                must_create,
            })?;
            undo.push(Call::CloseXrcDomain { opening });
            let stand_in =
                open_own(session, without_queues(pd, cq.handle, Xrc::StandIn), &cq, None)?;
            Ok(Object::create(
                context,
                opening,
                ibv_xrcd { context: pointer },
                Xrcd { pd, cq, stand_in, users: Users::default(), _file: hold_inode(fd) },
            ))
        };
        open().inspect_err(|_| undo.iter().rev().for_each(|call| drop(session.call(call))))
    })
}

pub unsafe extern "C" fn close_xrcd(pointer: *mut ibv_xrcd) -> c_int {
    errno_of(verb!(ibv_close_xrcd), || {
        let domain = Object::<Xrcd>::live(pointer)?;
        domain.users.check_none("the XRC domain still has a QP or an SRQ")?;
        domain.stand_in.destroy()?;
        for call in [
            Call::CloseXrcDomain { opening: domain.handle },
            Call::DestroyCq { cq: domain.cq.handle },
            Call::DeallocatePd { pd: domain.pd },
        ] {
            domain.session().destroy(&call)?;
        }
        // SAFETY: it is live, and this is its last use.
        unsafe { Object::<Xrcd>::destroy(pointer, |_| true) };
        Ok(())
    })
}

impl Object<Xrcd> {
    pub fn create_target(
        &self,
        qp_context: *mut c_void,
        make: Maker,
    ) -> Result<*mut ibv_qp, Failure> {
        let request = without_queues(self.pd, self.cq.handle, Xrc::Target(self.handle));
        Ok(self.handle_on(make(self.session(), request)?, qp_context))
    }

    fn handle_on(&self, qp_num: u32, qp_context: *mut c_void) -> *mut ibv_qp {
        let state = state_of(self.session(), qp_num);
        let public =
            ibv_qp { qp_context, qp_num, state, qp_type: IBV_QPT_XRC_RECV, ..ibv_qp::default() };
        let hold = Hold { opening: self.handle, _domain: self.users.add() };
        Qp { hold: Some(hold), ..Qp::new(self.stand_in.clone()) }.publish(self.context, public)
    }

    pub fn create_proxy(
        &self,
        pd: u32,
        cq: &Arc<CompletionQueue>,
        srq: &Arc<ReceiveQueue>,
    ) -> Result<SrqProxy, Failure> {
        let request = QpRequest {
            srq: Some(srq.place.id),
            ..without_queues(pd, cq.handle, Xrc::SrqProxy(self.handle))
        };
        Ok(SrqProxy {
            qp: open_own(self.session(), request, cq, Some(srq.clone()))?,
            _domain: self.users.add(),
        })
    }
}

pub unsafe extern "C" fn open_qp(
    _context: *mut ibv_context,
    attributes: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    null_on_failure(verb!(ibv_open_qp), || {
        // SAFETY: the caller passes valid attributes.
        let ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_context, qp_type } =
            *unsafe { argument(attributes) }?;
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        require(
            comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == needed,
            "comp_mask must name qp_num, xrcd and qp_type",
        )?;
        require(qp_type == IBV_QPT_XRC_RECV, "qp_type: only an XRC_RECV QP can be opened")?;
        let domain = Object::<Xrcd>::live(xrcd)?;
        domain.session().call(&Call::HoldXrcTarget { opening: domain.handle, qpn: qp_num })?;
        Ok(domain
            .handle_on(qp_num, if comp_mask == needed { std::ptr::null_mut() } else { qp_context }))
    })
}
