//! Turns what Rust believes about the ABI into C static assertions, and compiles them.

use std::fmt::{Display, Write as _};
use std::io::Write as _;
use std::process::{Command, Stdio};

const HEADERS: [&str; 7] = [
    "infiniband/ib.h",
    "infiniband/verbs.h",
    "infiniband/sa.h",
    "infiniband/umad.h",
    "rdma/ib_user_sa.h",
    "rdma/ib_user_verbs.h",
    "rdma/rdma_cma.h",
];

pub struct HeaderCheck {
    source: String,
    /// How C spells the type whose fields come next.
    current: String,
}

impl HeaderCheck {
    pub fn new() -> Self {
        let source = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
        Self { source, current: String::new() }
    }

    /// `place` is empty for a named C type, else a struct and the path to a member of that type.
    pub fn begin_type<T>(&mut self, kind: &str, name: &str, place: &[&str]) {
        self.current = match place {
            [] => format!("{kind} {name}"),
            [outer, path @ ..] => format!("__typeof__(((struct {outer} *)0)->{})", path.join(".")),
        };
        self.constant(&format!("sizeof({})", self.current), size_of::<T>());
        self.constant(&format!("_Alignof({})", self.current), align_of::<T>());
    }

    pub fn field<T>(&mut self, name: &str, offset: usize) {
        let name = name.trim_end_matches('_');
        self.constant(&format!("offsetof({}, {name})", self.current), offset);
        self.constant(&format!("sizeof((({} *)0)->{name})", self.current), size_of::<T>());
    }

    pub fn constant(&mut self, expression: &str, value: impl Display) {
        let message = format!("Rust has {value} for {expression}");
        writeln!(self.source, "_Static_assert(({expression}) == {value}, \"{message}\");").unwrap();
    }

    pub fn compile(self) {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-x", "c", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler");
        compiler.stdin.take().unwrap().write_all(self.source.as_bytes()).unwrap();
        let agreed = compiler.wait().unwrap().success();
        assert!(agreed, "a header (lib{{ibverbs,rdmacm,ibumad}}-dev) is missing or disagrees");
    }
}
