//! The end that listens and accepts.

use std::net::IpAddr;

use anyhow::{Context, Result};
use softib_abi::{RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_ESTABLISHED};

use super::end::End;
use super::{Side, Storm, label, messages};
use crate::channel::{Channel, Message};
use crate::verbs::cm::Event;

/// Runs the server's end of a storm.
pub fn serve(channel: &mut Channel, storm: Storm, address: IpAddr) -> Result<()> {
    End::run(channel, storm, |end| {
        let port = end.connections.listen(address)?;
        end.watch.channel.send(&Message::Listening(port))?;
        end.await_each_or_request(RDMA_CM_EVENT_ESTABLISHED, |_, _, _| Ok(()), accept)?;
        end.watch.channel.send(&Message::Ready)?;

        messages::exchange(end, Side::Server)?;
        end.watch.channel.send(&Message::Done)?;

        // The client's own event waits for this answer.
        end.await_each(RDMA_CM_EVENT_DISCONNECTED, |all, number, _| all.disconnect(number))?;
        end.destroy()?;
        end.watch.channel.send(&Message::Done)?;
        end.watch.expect(&Message::Goodbye)
    })
}

fn accept(end: &mut End, event: Event) -> Result<()> {
    let data = &event.private_data;
    let connection = label::read(Side::Client, data).filter(|&n| n < end.storm.connections);
    let (connection, request) = connection
        .zip(event.request)
        .with_context(|| format!("a request has the wrong private data: {}", label::show(data)))?;
    let all = &mut end.connections;
    let accepted = all
        .adopt(connection, request)
        .and_then(|()| all.create_qp(connection))
        .and_then(|()| all.accept(connection, &label::write(Side::Server, connection)));
    end.about(connection, accepted)
}
