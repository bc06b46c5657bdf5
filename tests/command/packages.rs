//! What `scripts/package` makes.

use std::process::Command;

use crate::support::Fabric;

/// Empties rdma-core's libraries, and leaves no way to the binary that was packaged.
const WITHOUT_RDMA_CORE: &str = r#"
    for library in $(ldconfig -p | grep -Eo '/.*/lib(ibverbs|rdmacm|ibumad|mlx5|efa)\.so.*'); do
        mount --bind /dev/null "$library"
    done
    mount --bind /dev/null softib
    ibv_devices 2>&1 | grep -q 'error while loading shared libraries'
"#;

#[test]
fn each_package_runs_a_benchmark_without_rdma_core() {
    let fabric = Fabric::polling();
    let mut package = Command::new(format!("{}/scripts/package", crate::support::ROOT));
    package.arg("--binary").arg(fabric.binary()).arg("--out").arg(fabric.home());
    fabric.spawn(&mut package).success();
    fabric.script("mkdir tar; tar -xf *.tar.gz -C tar --strip-components=1; dpkg -x *.deb deb");
    assert!(fabric.script("dpkg-deb --field *.deb Depends").starts_with("libc6 (>= 2."));

    for prefix in ["tar", "deb/usr"] {
        fabric.script(&format!(
            "cd {prefix}/share; ls man/man1/softib.1* man/man1/softib-run.1* zsh/*/_softib \
             bash-completion/*/softib fish/*/softib.fish doc/softib/LICENSE-{{MIT,APACHE}}
             grep -q '^====.* clap ' doc/softib/LICENSE-THIRD-PARTY"
        ));
        let script = format!(
            "{WITHOUT_RDMA_CORE} XDG_CACHE_HOME=$PWD/{prefix} \
             {prefix}/bin/softib bench --fabric ./fabric --require-traffic lat -s 8 -n 100
             {prefix}/bin/softib down --fabric ./fabric"
        );
        fabric.spawn(fabric.command("unshare").args(["-rm", "bash", "-ec", &script])).success();
    }
}
