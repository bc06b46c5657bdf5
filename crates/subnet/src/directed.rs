//! Directed routes, which need neither LIDs nor tables.

use softib_wire::PERMISSIVE_LID;
use softib_wire::mad::{Header, Mad, class, status};
use softib_wire::smp::{HOP_POINTER, INITIAL_PATH, MOST_HOPS, RETURN_PATH, Route};

use crate::{End, Lane, Network};

impl Network {
    /// Where the response to an SMP from `lid` would arrive.
    pub fn way_back(&self, at: End, lid: u16, smp: &Mad) -> Option<End> {
        let header = Header::parse(smp)?;
        let mut response = *smp;
        if header.class != class::SUBNET_DIRECTED {
            return self.route(at, lid, Lane::Management).ok();
        }
        response[..Header::LENGTH].copy_from_slice(&header.answered(0).emit());
        self.carry_directed(at, lid, &mut response)
    }

    /// Carries an SMP out or back, and gives the port at which it arrives. `lid` is where a
    /// route leads that starts with a part by LID.
    pub fn carry_directed(&self, from: End, lid: u16, smp: &mut Mad) -> Option<End> {
        let route = Route::parse(smp)?;
        let is_returning = Header::parse(smp)?.status & status::RETURNING != 0;
        let hops = Some(usize::from(route.hop_count)).filter(|hops| *hops <= MOST_HOPS)?;
        let [near, far] = if is_returning {
            [route.destination_lid, route.source_lid]
        } else {
            [route.source_lid, route.destination_lid]
        };
        let by_lid = |from, lid| self.route(from, lid, Lane::Management).ok();
        let mut at = if near == PERMISSIVE_LID { from } else { by_lid(from, lid)? };
        for step in 1..=hops {
            let port = if is_returning {
                smp[RETURN_PATH + hops + 1 - step]
            } else {
                smp[INITIAL_PATH + step]
            };
            let node = self.node(at);
            let (out, exists) = if node.is_switch() {
                (End { port, ..at }, (1..=node.port_count()).contains(&port))
            } else {
                // A program knows each port as the first of a device.
                (at, step == 1 && at == from && [1, at.port].contains(&port))
            };
            if !exists {
                return None;
            }
            at = self.cross(out, Lane::Management).ok()?;
            if !is_returning {
                smp[RETURN_PATH + step] = at.port;
            }
        }
        smp[HOP_POINTER] = if is_returning { 0 } else { route.hop_count + 1 };
        if far == PERMISSIVE_LID { Some(at) } else { by_lid(at, far) }
    }
}
