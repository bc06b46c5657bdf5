//! Advice about on-demand regions.

use std::ffi::c_int;

use softib_abi::*;
use softib_adapter::fabric::Keys;
use softib_adapter::member::page_in;
use softib_control::Failure;
use softib_transport::{Access, KeyFault, KeyTable, KeyUser};

use super::domains::Pd;
use super::object::Object;
use super::post::{post_failure, sges};
use super::{errno_of, require, unsupported};

/// `ibv_advise_mr`.
///
/// The adapter has no page tables of its own, so only the process's are filled, and always at once.
pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    list: *mut ibv_sge,
    count: u32,
) -> c_int {
    errno_of(verb!(ibv_advise_mr), || {
        let need = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => Access::LOCAL_WRITE,
            IBV_ADVISE_MR_ADVICE_PREFETCH | IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => {
                Access::empty()
            }
            _ => return Err(unsupported("this advice")),
        };
        require(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, "flags has unknown bits")?;
        let pd = Object::<Pd>::live(pd)?;
        // SAFETY: the caller passes that many entries.
        let list = unsafe { sges(list, count as isize) }.map_err(post_failure)?;
        for sge in list {
            let user = KeyUser::Local { pd: pd.handle };
            let mut keys = Keys::new(pd.session().fabric);
            let span = keys.resolve(user, need | Access::ON_DEMAND, *sge).map_err(|fault| {
                let errno = match fault {
                    KeyFault::OutOfBounds { .. } => libc::EFAULT,
                    KeyFault::Unknown(_) => libc::ENOENT,
                    KeyFault::Denied(_, lacking) if lacking.contains(Access::ON_DEMAND) => {
                        libc::EINVAL
                    }
                    _ => libc::EPERM,
                };
                Failure::new(errno, fault.to_string())
            })?;
            let start = span.address as usize;
            let for_writing = !need.is_empty();
            let is_in = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT
                || match page_in(span.address, span.length.into(), for_writing) {
                    // Before Linux 5.14, the pages come at their first use.
                    Err(rustix::io::Errno::INVAL) => softib_pinning::is_mapped(
                        &(start..start + span.length as usize),
                        for_writing,
                    ),
                    outcome => outcome.is_ok(),
                };
            if !is_in && flags != 0 {
                return Err(Failure::new(libc::EFAULT, "sg_list: not all of it is mapped"));
            }
        }
        Ok(())
    })
}
