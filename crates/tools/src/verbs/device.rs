//! Choosing and opening a device's port.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::{io, ptr, slice};

use anyhow::{Context, Result, anyhow, ensure};
use softib_abi::*;

use super::library::{Owned, Verbs, check};

#[derive(clap::Args, Debug)]
pub struct PortChoice {
    /// The RDMA device to use [default: the first]
    #[arg(short = 'd', long, value_name = "NAME")]
    ib_dev: Option<String>,

    /// The device's port
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    ib_port: u8,

    /// Address by this GID [default: by LID on InfiniBand, by an IPv4 GID on Ethernet]
    #[arg(short = 'x', long, value_name = "N")]
    gid_index: Option<u8>,
}

impl PortChoice {
    pub fn is_default(&self) -> bool {
        self.ib_dev.is_none() && self.ib_port == 1 && self.gid_index.is_none()
    }
}

/// An active port, and a protection domain on its device.
pub struct Device {
    pub name: String,
    pub port: u8,
    pub(super) limits: ibv_device_attr,
    pub(super) port_attr: ibv_port_attr,
    pub(super) gid_index: u8,
    pub(super) gid: [u8; 16],
    /// Whether packets need a global route header.
    pub(super) global: bool,
    pub(super) pd: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) verbs: Verbs,
}

impl Device {
    pub fn open(choice: &PortChoice) -> Result<Self> {
        let verbs = Verbs::load()?;
        let (name, context) = open_context(&verbs, choice.ib_dev.as_deref())?;
        let raw = context.as_ptr();
        let port = choice.ib_port;

        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is live and `limits` is ours to write.
        check(unsafe { (verbs.ibv_query_device)(raw, &mut limits) })
            .with_context(|| format!("cannot query {name}"))?;
        let mut port_attr = ibv_port_attr::default();
        // SAFETY: likewise for `port_attr`.
        check(unsafe { (verbs.ibv_query_port)(raw, port, &mut port_attr) })
            .with_context(|| format!("cannot query port {port} of {name}"))?;
        ensure!(port_attr.state == IBV_PORT_ACTIVE, "port {port} of {name} is not active");

        let gid_at = |index: u8| {
            let mut gid = ibv_gid::default();
            // SAFETY: likewise for `gid`, for whose `raw` view any bytes are valid.
            let (result, gid) =
                unsafe { ((verbs.ibv_query_gid)(raw, port, index.into(), &mut gid), gid.raw) };
            (result == 0 && gid != [0; 16]).then_some(gid)
        };
        let ethernet = port_attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        let gid_index = match choice.gid_index {
            Some(index) => index,
            None if ethernet => {
                let indices = (0..=u8::MAX).take_while(|&i| i32::from(i) < port_attr.gid_tbl_len);
                routable_index(&indices.map(gid_at).collect::<Vec<_>>())
            }
            None => 0,
        };
        let gid = gid_at(gid_index)
            .with_context(|| format!("port {port} of {name} has no GID at index {gid_index}"))?;
        let global = ethernet || choice.gid_index.is_some();

        // SAFETY: the context is live, and outlives the domain by the order of our fields.
        let pd = unsafe { Owned::new((verbs.ibv_alloc_pd)(raw), verbs.ibv_dealloc_pd) }
            .context("cannot allocate a protection domain")?;
        Ok(Self { name, port, limits, port_attr, gid_index, gid, global, pd, context, verbs })
    }

    pub fn is_ethernet(&self) -> bool {
        self.port_attr.link_layer == IBV_LINK_LAYER_ETHERNET
    }
}

fn open_context(verbs: &Verbs, wanted: Option<&str>) -> Result<(String, Owned<ibv_context>)> {
    let mut count = 0;
    // SAFETY: `count` is ours to write.
    let list = ptr::NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut count) })
        .ok_or_else(io::Error::last_os_error)
        .context("no RDMA device was found")?;
    // SAFETY: the list holds `count` devices until it is freed, below.
    let devices = unsafe { slice::from_raw_parts(list.as_ptr(), count.max(0) as usize) };
    let name_of = |&device| {
        // SAFETY: the device is on the list, and its name is a C string inside it.
        unsafe { CStr::from_ptr((verbs.ibv_get_device_name)(device)) }
            .to_string_lossy()
            .into_owned()
    };
    let names: Vec<String> = devices.iter().map(name_of).collect();

    let opened = match (names.iter().position(|name| wanted.is_none_or(|w| w == name)), wanted) {
        (Some(index), _) => {
            let name = names[index].clone();
            // SAFETY: the device is on the list, and the new context is ours alone.
            unsafe { Owned::new((verbs.ibv_open_device)(devices[index]), verbs.ibv_close_device) }
                .with_context(|| format!("cannot open {name}"))
                .map(|context| (name, context))
        }
        (None, Some(wanted)) if !names.is_empty() => {
            Err(anyhow!("no RDMA device is called {wanted}; found {}", names.join(", ")))
        }
        (None, _) => Err(anyhow!("no RDMA device was found")),
    };
    // SAFETY: this is the list's last use, and an open device does not depend on it.
    unsafe { (verbs.ibv_free_device_list)(list.as_ptr()) };
    opened
}

/// The index of the first IPv4 address. One that is listed twice has RoCE v2 last.
fn routable_index(table: &[Option<[u8; 16]>]) -> u8 {
    let ipv4 = table.iter().flatten().find(|&&gid| Ipv6Addr::from(gid).to_ipv4_mapped().is_some());
    let index = ipv4.and_then(|ipv4| table.iter().rposition(|gid| gid.as_ref() == Some(ipv4)));
    index.map_or(0, |index| index as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ethernet_prefers_ipv4_over_roce_v2() {
        let [local, first, second] = ["fe80::1", "::ffff:192.0.2.1", "::ffff:192.0.2.2"]
            .map(|text| Some(text.parse::<Ipv6Addr>().unwrap().octets()));
        assert_eq!(routable_index(&[local, first, None]), 1);
        assert_eq!(routable_index(&[local, local, first, first, second, second]), 3);
        assert_eq!(routable_index(&[local, None]), 0);
    }
}
