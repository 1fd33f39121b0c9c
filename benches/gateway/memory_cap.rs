//! A control group whose processes the kernel kills if they pass a size together.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub(crate) struct MemoryCap(PathBuf);

impl MemoryCap {
    /// `None` without the right to make one.
    pub(crate) fn new(mebibytes: u64) -> Option<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = |controller: &str| groups.lines().find_map(|line| line.split_once(&format!(":{controller}:/")));
        let (parent, limit) = match own("memory") {
            Some((_, own)) => (Path::new("/sys/fs/cgroup/memory").join(own), "memory.limit_in_bytes"),
            // In cgroup v2, a group that has processes cannot limit its children.
            None => (Path::new("/sys/fs/cgroup").join(Path::new(own("")?.1).parent()?), "memory.max"),
        };
        let cap = Self(parent.join(format!("llmgw-bench-{}", std::process::id())));
        fs::create_dir(&cap.0).and_then(|()| fs::write(cap.0.join(limit), (mebibytes << 20).to_string())).ok()?;
        // Only cgroup v2 has it.
        let _ = fs::write(cap.0.join("memory.swap.max"), "0");
        Some(cap)
    }

    pub(crate) fn add(&self, id: u32) {
        fs::write(self.0.join("cgroup.procs"), id.to_string()).unwrap();
    }
}

/// Its processes must have ended.
impl Drop for MemoryCap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
