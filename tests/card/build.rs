//! Takes the command and ring layouts from the system's headers.

fn main() {
    let headers = ["infiniband/mlx5dv.h", "rdma/ib_user_verbs.h", "rdma/mlx5-abi.h"];
    let out_dir = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    bindgen::builder()
        .header_contents("abi.h", &headers.map(|header| format!("#include <{header}>\n")).concat())
        .allowlist_type("ib_uverbs_(write_cmds|cmd_hdr|(get_context|reg_mr|query_(device|port|qp))_resp)")
        .allowlist_type("ib_uverbs_(create_[cq][qp](_resp)?|(modify|query|destroy)_qp|destroy_cq)")
        .allowlist_type("mlx5_(ib_alloc_ucontext_resp|ib_create_(cq|qp)|cqe64)")
        .allowlist_var("MLX5_(OPCODE|CQE|WQE_CTRL|INLINE|SND|RCV)_.*|IBV_LINK_LAYER_.*")
        .allowlist_type("ibv_(qp_attr_mask|qp_state|qp_type|port_state|mtu|atomic_cap)")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()
        .expect("the headers of libibverbs-dev are installed")
        .write_to_file(format!("{out_dir}/abi.rs"))
        .expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
}
