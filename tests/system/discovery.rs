//! `llmgw agent discover`, on a fake NVML, on sysfs trees, and on captures from real machines.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use llmgw_testkit::tools;
use tempfile::TempDir;

use super::*;

/// A machine whose `/sys`, libraries and programs are one directory.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        // Hides the real library, on a machine that has one.
        machine.write("libnvidia-ml.so.1", "");
        machine
    }

    fn with_nvml() -> Self {
        let machine = Self::new();
        let mut compile = Command::new("cc");
        compile
            .args(["-shared", "-fPIC", "-o", "libnvidia-ml.so.1"])
            .arg(tools::repository().join("tests/fakes/nvml.c"));
        assert!(compile.current_dir(&machine.0).status().unwrap().success());
        machine
    }

    /// Its `nvidia-smi` prints a file for each pattern of arguments, and refuses all others.
    fn with_smi(outputs: &[(&str, &Path)]) -> Self {
        let machine = Self::new();
        let cases: String =
            outputs.iter().map(|(pattern, file)| format!("{pattern}) /bin/cat '{}' ;;\n", file.display())).collect();
        machine.write(
            "smi",
            &format!("#!/bin/sh\ncase \"$*\" in\n{cases}*) echo 'Unable to reach the driver'; exit 9 ;;\nesac\n"),
        );
        // A file that this process has written may still be open in another test's fork, and then cannot be run.
        assert!(Command::new("cp").args(["smi", "nvidia-smi"]).current_dir(&machine.0).status().unwrap().success());
        fs::set_permissions(machine.0.path().join("nvidia-smi"), fs::Permissions::from_mode(0o755)).unwrap();
        machine
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Puts a device on the PCI tree, and makes `link` point to it.
    fn add_pci_device(&self, link: &str, pci_path: &str, numa_node: i32) {
        self.write(&format!("devices/{pci_path}/numa_node"), &format!("{numa_node}\n"));
        let link = self.0.path().join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(self.0.path().join("devices").join(pci_path), link).unwrap();
    }

    fn write_port(&self, hca: &str, link_layer: &str, more: &[(&str, &str)]) {
        for (file, text) in
            [("link_layer", link_layer), ("state", "4: ACTIVE\n"), ("rate", "400 Gb/sec (4X NDR)")].iter().chain(more)
        {
            self.write(&format!("class/infiniband/{hca}/ports/1/{file}"), text);
        }
    }

    fn discover_at(&self, sysfs: &Path, scenario: &str, settings: &str) -> Result<Value, String> {
        self.write("settings.yaml", settings);
        let mut command = tools::llmgw_command();
        command.args(["agent", "discover", "-o", "json", "--config", "settings.yaml", "--sysfs-root"]).arg(sysfs);
        command.env("PATH", self.0.path()).env("LD_LIBRARY_PATH", self.0.path()).env("FAKE_NVML", scenario);
        let output = command.current_dir(&self.0).output().unwrap();
        if output.status.success() {
            Ok(serde_json::from_slice(&output.stdout).unwrap())
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    }

    fn discover(&self, scenario: &str, settings: &str) -> Result<Value, String> {
        self.discover_at(self.0.path(), scenario, settings)
    }
}

fn column(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn nvml_gives_classes_in_bus_order_and_the_nearest_hcas() {
    let machine = Machine::with_nvml();
    for card in 0..4 {
        let pci_path = format!("pci0000:{0}0/0000:{0}0:01.0/0000:a{card}:00.0", card / 2);
        machine.add_pci_device(&format!("bus/pci/devices/0000:a{card}:00.0"), &pci_path, card / 2);
    }
    for (hca, pci_path, numa_node) in
        [("mlx5_0", "pci0000:00/0000:00:01.0/0000:05:00.0", 0), ("mlx5_1", "pci0000:70/0000:71:00.0", 1)]
    {
        machine.write_port(hca, "InfiniBand", &[]);
        machine.add_pci_device(&format!("class/infiniband/{hca}/device"), pci_path, numa_node);
    }
    let found = machine.discover("bridges", "").unwrap();
    assert_eq!([&found["source"], &found["driverVersion"], &found["cudaVersion"]], ["nvml", "580.1", "12.8"]);
    let first = &found["gpus"][0];
    assert_eq!(
        [&first["class"], &first["computeCapability"], &first["busId"], &first["interconnect"]],
        ["h100-80g", "9.0", "0000:a0:00.0", "nvlink"]
    );
    assert_eq!(
        [&first["schedulable"], &first["eccEnabled"], &first["temperatureC"]],
        [&json!(true), &json!(true), &Value::Null]
    );
    assert_eq!(column(&found["gpus"], "uuid"), json!(["GPU-0", "GPU-1", "GPU-2", "GPU-3"]));
    assert_eq!(column(&found["gpus"], "nvlinkDomain"), json!([0, 0, 2, 2]));
    assert_eq!(column(&found["gpus"], "numaNode"), json!([0, 0, 1, 1]));
    assert_eq!(column(&found["gpus"], "nearestHcas"), json!([["mlx5_0"], ["mlx5_0"], ["mlx5_1"], ["mlx5_1"]]));
    let renamed = machine.discover("bridges", "agent: {gpus: {classes: {NVIDIA H100 80GB HBM3: h100-sxm}}}").unwrap();
    assert_eq!(renamed["gpus"][0]["class"], "h100-sxm");
}

#[test]
fn gpus_on_an_nvswitch_form_one_domain_and_need_fabric_manager() {
    let machine = Machine::with_nvml();
    let gpus = machine.discover("switch", "").unwrap()["gpus"].take();
    assert_eq!(
        [column(&gpus, "nvlinkDomain"), column(&gpus, "schedulable")],
        [json!([0, 0, 0, 0]), json!([true, true, true, true])]
    );
    assert_eq!(gpus[0]["interconnect"], "nvswitch");
    let gpus = machine.discover("no-fabric-manager", "").unwrap()["gpus"].take();
    assert!(gpus[0]["schedulable"] == false && gpus[0]["reason"].as_str().unwrap().contains("Fabric Manager"));
}

#[test]
fn faulty_and_mig_gpus_are_unschedulable_with_a_reason() {
    let gpus = Machine::with_nvml().discover("sick", "").unwrap()["gpus"].take();
    assert_eq!(column(&gpus, "schedulable"), json!([true, false, false, false]));
    for (card, reason) in [(1, "Xid 79"), (2, "MIG is enabled"), (3, "could not be remapped")] {
        assert!(gpus[card]["reason"].as_str().unwrap().contains(reason), "{}", gpus[card]);
    }
    assert_eq!(
        (&gpus[0]["busy"], &gpus[0]["processes"]),
        (&json!(true), &json!([{"pid": 4242, "name": "train-4242", "memoryMib": 300, "foreign": true}]))
    );
}

#[test]
fn a_gpu_that_has_fallen_off_the_bus_hides_no_other_and_shifts_no_index() {
    let machine = Machine::with_nvml();
    for card in 0..4 {
        machine.write(&format!("bus/pci/devices/0000:a{card}:00.0/vendor"), "0x10de\n");
        machine.write(&format!("bus/pci/devices/0000:a{card}:00.0/class"), "0x030200\n");
    }
    let gpus = machine.discover("lost", "").unwrap()["gpus"].take();
    assert_eq!(column(&gpus, "uuid"), json!(["GPU-0", "unknown-1", "GPU-2", "GPU-3"]));
    assert_eq!(column(&gpus, "schedulable"), json!([true, false, true, true]));
    assert!(gpus[1]["reason"].as_str().unwrap().contains("fell off the bus"), "{}", gpus[1]);
}

#[test]
fn a_gpu_with_unified_memory_reports_the_system_memory() {
    let gpu = Machine::with_nvml().discover("shared-memory", "").unwrap()["gpus"][0].take();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let system_kib: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(gpu["memoryMib"].as_u64().unwrap() >= system_kib / 1024, "{gpu}");
    assert_eq!([&gpu["memoryUsedMib"], &gpu["schedulable"], &gpu["busy"]], [&Value::Null, &json!(true), &json!(false)]);
}

#[test]
fn an_rdma_device_that_is_neither_infiniband_nor_roce_is_on_no_fabric() {
    let machine = Machine::new();
    for (hca, node_type, link_layer) in [
        ("efa_0", "7: unspecified", "Unknown"),
        ("mlx5_0", "1: CA", "InfiniBand"),
        ("other_0", "1: CA", "Unknown"),
        ("usnic_0", "6: usNIC UDP", "Ethernet"),
    ] {
        machine.write_port(hca, link_layer, &[]);
        machine.write(&format!("class/infiniband/{hca}/node_type"), node_type);
    }
    let labels = "agent: {fabrics: [{name: a, hcas: [efa_0, mlx5_0, other_0, usnic_0]}]}";
    let ports = machine.discover("", labels).unwrap()["ports"].take();
    assert_eq!(column(&ports, "fabric"), json!(["unknown", "a", "unknown", "unknown"]));
    assert_eq!(column(&ports, "linkLayer"), json!(["Unknown", "InfiniBand", "Unknown", "Ethernet"]));
}

#[test]
fn an_xid_error_is_remembered_by_the_next_process() {
    let machine = Machine::with_nvml();
    let settings = json!({"agent": {"weights": {"directory": machine.0.path().join("weights")}}}).to_string();
    let has_xid = |scenario| machine.discover(scenario, &settings).unwrap()["gpus"][1].to_string().contains("Xid 79");
    assert_eq!(["switch", "sick", "switch"].map(has_xid), [false, true, true]);
}

#[test]
fn a_failed_probe_is_an_error_and_only_a_machine_without_gpus_reports_none() {
    let machine = Machine::with_nvml();
    for (scenario, expected) in
        [("all-lost", "NVML: device fell off the bus"), ("no-driver", "NVML: NVIDIA driver is not loaded")]
    {
        let error = machine.discover(scenario, "").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert!(Machine::with_smi(&[]).discover("", "").unwrap_err().contains("nvidia-smi: Unable to reach the driver"));

    let bare = Machine::new();
    assert_eq!(bare.discover("", "").unwrap()["gpus"], json!([]));
    assert!(bare.discover_at(Path::new("absent"), "", "").unwrap_err().contains("cannot read absent"));
    bare.write("bus/pci/devices/0000:a0:00.0/vendor", "0x10de\n");
    bare.write("bus/pci/devices/0000:a0:00.0/class", "0x030200\n");
    assert!(bare.discover("", "").unwrap_err().contains("0000:a0:00.0 is an NVIDIA GPU"));
    assert_eq!(bare.discover("", "agent: {gpus: {probe: none}}").unwrap()["gpus"], json!([]));
}

#[test]
fn ports_join_fabrics_by_exact_name_or_gid_prefix_and_excluded_hcas_join_none() {
    let machine = Machine::new();
    let gid = |prefix: &str| format!("{prefix}:0015:5dff:fd34:11eb\n");
    machine.write_port(
        "mlx5_1",
        "InfiniBand",
        &[("gids/0", &gid("fe80:0000:0000:0000")), ("lid", "0x33bf\n"), ("sm_lid", "0x1\n")],
    );
    machine.write_port(
        "mlx5_10",
        "InfiniBand",
        &[("gids/0", &gid("fec0:0000:0000:000b")), ("state", "1: DOWN\n"), ("rate", "2.5 Gb/sec (1X)")],
    );
    machine.write_port("mlx5_11", "InfiniBand", &[("gids/0", "unknown\n")]);
    machine.write_port("mlx5_2", "InfiniBand", &[]);
    machine.write("class/infiniband/mlx5_2/device/vpd", "\u{2}..VA0MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z");
    machine.write_port("i40iw0", "InfiniBand", &[]);
    let labels =
        "agent: {fabrics: [{name: a, hcas: [mlx5_1, mlx5_2, i40iw0]}, {name: b, gidPrefix: '0xfec000000000000b'}]}";
    let ports = machine.discover("", labels).unwrap()["ports"].take();
    assert_eq!(column(&ports, "hca"), json!(["i40iw0", "mlx5_1", "mlx5_2", "mlx5_10", "mlx5_11"]));
    assert_eq!(column(&ports, "fabric"), json!(["unknown", "a", "unknown", "b", "unknown"]));
    assert_eq!(column(&ports, "excluded"), json!(["iWARP", null, "it manages the NVSwitch", null, null]));
    assert_eq!(
        [&ports[1]["lid"], &ports[1]["smLid"], &ports[3]["active"], &ports[3]["rateGbps"]],
        [&json!(0x33bf), &json!(1), &json!(false), &json!(2.5)]
    );
}

#[test]
fn each_roce_port_has_its_own_gid_index() {
    let machine = Machine::new();
    for (hca, usable) in [("mlx5_0", 5), ("mlx5_1", 7)] {
        machine.write_port(hca, "Ethernet", &[("gids/2", "0000:0000:0000:0000:0000:0000:0000:0000\n")]);
        let ipv4 = "0000:0000:0000:0000:0000:ffff:0a00:0001\n";
        for (index, gid, kind) in
            [(1, "fe80:0:0:0:1:2:3:4\n", "RoCE v2\n"), (usable - 1, ipv4, "IB/RoCE v1\n"), (usable, ipv4, "RoCE v2\n")]
        {
            machine.write_port(
                hca,
                "Ethernet",
                &[(&format!("gids/{index}"), gid), (&format!("gid_attrs/types/{index}"), kind)],
            );
        }
        // Reading this fails, as reading an unused entry does.
        machine.write_port(hca, "Ethernet", &[("gids/0/x", "")]);
    }
    let ports = machine.discover("", "").unwrap()["ports"].take();
    assert_eq!(
        [column(&ports, "gidIndex"), column(&ports, "linkLayer")],
        [json!([5, 7]), json!(["Ethernet", "Ethernet"])]
    );
}

#[test]
fn captures_of_real_gpus_are_read() {
    let Some(data) = tools::data("hardware") else { return };
    for (card, class, count, link) in [
        ("a100", "a100-40g", 1, "pcie"),
        ("b200", "b200-179g", 8, "nvswitch"),
        ("h100", "h100-80g", 8, "nvswitch"),
        ("l40s", "l40s-45g", 1, "pcie"),
        ("t4", "t4-15g", 1, "pcie"),
    ] {
        let found = Machine::with_smi(&[("'-q -x'", &data.join(format!("k8s-test-infra/qx-{card}.xml")))])
            .discover("", "")
            .unwrap();
        let gpus = &found["gpus"];
        for (field, expected) in [
            ("class", json!(class)),
            ("schedulable", json!(true)),
            ("busy", json!(false)),
            ("interconnect", json!(link)),
        ] {
            assert_eq!(column(gpus, field), json!(vec![expected; count]), "{card}");
        }
        assert_eq!(
            (&gpus[count - 1]["nvlinkDomain"], &gpus[0]["computeCapability"]),
            (&json!((count > 1).then_some(0)), &Value::Null)
        );
        assert!(
            found["cudaVersion"].is_string()
                && gpus[0]["uncorrectedEccErrors"] == 0
                && gpus[0]["temperatureC"].is_u64()
        );
    }
    for (capture, class, capability, used, processes) in [
        ("h100-80gb-hbm3", "h100-80g", "9.0", 0, 3),
        ("h100-mig", "h100-80g", "9.0", 59, 3),
        ("h200", "h200-140g", "9.0", 0, 3),
        ("l40s", "l40s-45g", "8.9", 0, 2),
    ] {
        let [gpus, apps, topology] = ["query-gpu.csv", "compute-apps.csv", "topo-m.txt"]
            .map(|file| data.join("nvidia_gpu_exporter").join(capture).join(file));
        let machine =
            Machine::with_smi(&[("--query-gpu*", &gpus), ("--query-compute-apps*", &apps), ("topo*", &topology)]);
        let gpu = machine.discover("", "").unwrap()["gpus"][0].take();
        assert_eq!(
            [&gpu["class"], &gpu["computeCapability"], &gpu["memoryUsedMib"], &gpu["numaNode"]],
            [&json!(class), &json!(capability), &json!(used), &json!(0)]
        );
        assert_eq!(
            (gpu["processes"].as_array().unwrap().len(), &gpu["nvlinkDomain"]),
            (processes, &Value::Null),
            "{capture}"
        );
        assert_eq!(gpu["reason"].as_str().map(|reason| &reason[..3]), (capture == "h100-mig").then_some("MIG"));
    }
}

#[test]
fn captures_of_real_infiniband_trees_are_read() {
    let Some(data) = tools::data("hardware") else { return };
    let ports =
        |tree: &str, settings| Machine::new().discover_at(&data.join(tree), "", settings).unwrap()["ports"].take();
    let node = ports("gpud/h100-node/sys", "agent: {fabrics: [{name: a, hcas: [mlx5_0, mlx5_9]}]}");
    let expected = |hca: &str| {
        if hca.contains("bond") {
            json!({"linkLayer": "Ethernet", "rateGbps": 200.0})
        } else {
            json!({"linkLayer": "InfiniBand", "rateGbps": 400.0})
        }
    };
    for port in node.as_array().unwrap() {
        let hca = port["hca"].as_str().unwrap();
        assert_eq!(json!({"linkLayer": port["linkLayer"], "rateGbps": port["rateGbps"]}), expected(hca));
        assert_eq!((&port["active"], port["fabric"] == "a"), (&json!(true), ["mlx5_0", "mlx5_9"].contains(&hca)));
    }
    assert_eq!(node.as_array().unwrap().len(), 9);
    let mixed = ports("procfs/sys", "agent: {fabrics: [{name: a, hcas: [hfi1_0, 'mlx4_0:2']}]}");
    assert_eq!(
        [column(&mixed, "rateGbps"), column(&mixed, "fabric")],
        [json!([100.0, 40.0, 40.0, 25.0]), json!(["unknown", "unknown", "a", "unknown"])]
    );
}

#[test]
fn nvidia_smi_is_queried_per_gpu_when_one_has_fallen_off_the_bus() {
    let healthy_report = tempfile::NamedTempFile::new().unwrap();
    let card = "<product_name>NVIDIA L4</product_name><uuid>GPU-b</uuid><pci><pci_bus_id>00000000:B0:00.0</pci_bus_id></pci>\
                <fb_memory_usage><total>23034 MiB</total></fb_memory_usage>";
    fs::write(&healthy_report, format!("<nvidia_smi_log><gpu>{card}</gpu></nvidia_smi_log>")).unwrap();
    let machine = Machine::with_smi(&[("'-q -x -i 0000:b0:00.0'", healthy_report.path())]);
    for bus_id in ["0000:a0:00.0", "0000:b0:00.0"] {
        machine.write(&format!("bus/pci/devices/{bus_id}/vendor"), "0x10de\n");
        machine.write(&format!("bus/pci/devices/{bus_id}/class"), "0x030200\n");
    }
    let gpus = machine.discover("", "").unwrap()["gpus"].take();
    assert_eq!(
        json!([gpus[0]["schedulable"], gpus[1]["schedulable"], gpus[1]["index"], gpus[1]["class"]]),
        json!([false, true, 1, "l4-22g"])
    );
}

#[test]
fn nvml_is_also_looked_for_under_the_drivers_roots() {
    let machine = Machine::with_nvml();
    let root = machine.0.path().join("driver");
    fs::create_dir_all(root.join("lib64")).unwrap();
    fs::rename(machine.0.path().join("libnvidia-ml.so.1"), root.join("lib64/libnvidia-ml.so.1")).unwrap();
    assert_eq!(machine.discover("bridges", "").unwrap()["source"], "none");
    let settings = format!("agent: {{gpus: {{driverRoots: [/absent, {}]}}}}", root.display());
    assert_eq!(machine.discover("bridges", &settings).unwrap()["source"], "nvml");
}
