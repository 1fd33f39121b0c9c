fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=llmgw");
    let descriptors =
        protox::compile(["llmgw/v1/agents.proto", "llmgw/v1/routes.proto", "llmgw/v1/tenants.proto"], ["."])?;
    tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
