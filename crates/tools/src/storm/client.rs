//! The end that connects, disconnects and keeps the time.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use softib_abi::*;

use super::end::End;
use super::{Side, Storm, label, messages};
use crate::channel::{Channel, Message, out_of_turn};
use crate::report::Phases;
use crate::verbs::cm::Connections;

/// Connects to `address`, or else to the address at the other end of the channel.
pub fn drive(
    channel: &mut Channel,
    storm: Storm,
    address: Option<IpAddr>,
    json: bool,
) -> Result<()> {
    let address = address.map_or_else(|| channel.peer_address(), Ok)?;
    End::run(channel, storm, |end| {
        end.watch.channel.send(&Message::OpenStorm { storm, address })?;
        let Message::Listening(port) = end.watch.receive()? else { return Err(out_of_turn()) };

        let mut phases = Phases::default();
        set_up(end, &mut phases, SocketAddr::new(address, port))?;
        let port = end.connections.pool().port.clone();
        let verified = phases.time("messages", || {
            let verified = messages::exchange(end, Side::Client)?;
            // A disconnection would flush the server's last sends.
            end.watch.expect(&Message::Done)?;
            // The server has checked as much.
            Ok(2 * verified)
        })?;
        tear_down(end, &mut phases)?;
        end.watch.channel.send(&Message::Goodbye)?;
        phases.print(&port, storm, verified, json)
    })
}

fn set_up(end: &mut End, phases: &mut Phases, server: SocketAddr) -> Result<()> {
    phases.time("create ids", || end.for_each(Connections::create_id))?;
    phases.time("resolve address", || {
        end.for_each(|all, connection| all.resolve_address(connection, server))?;
        end.await_each(RDMA_CM_EVENT_ADDR_RESOLVED, |_, _, _| Ok(()))
    })?;
    phases.time("resolve route", || {
        end.for_each(Connections::resolve_route)?;
        end.await_each(RDMA_CM_EVENT_ROUTE_RESOLVED, |_, _, _| Ok(()))
    })?;
    phases.time("create QPs", || end.for_each(Connections::create_qp))?;
    phases.time("connect", || {
        end.for_each(|all, number| all.connect(number, &label::write(Side::Client, number)))?;
        end.await_each(RDMA_CM_EVENT_ESTABLISHED, |_, connection, event| {
            let data = &event.private_data;
            let right = label::read(Side::Server, data) == Some(connection);
            ensure!(right, "its reply has the wrong private data: {}", label::show(data));
            Ok(())
        })?;
        end.watch.expect(&Message::Ready)
    })
}

fn tear_down(end: &mut End, phases: &mut Phases) -> Result<()> {
    phases.time("disconnect", || {
        end.for_each(Connections::disconnect)?;
        end.await_each(RDMA_CM_EVENT_DISCONNECTED, |_, _, _| Ok(()))
    })?;
    phases.time("destroy", || {
        end.destroy()?;
        end.watch.expect(&Message::Done)
    })
}
