//! Takes the command and ring layouts from the system's headers.

fn main() {
    let headers = [
        "infiniband/mlx5dv.h",
        "rdma/ib_user_verbs.h",
        "rdma/mlx5-abi.h",
        "rdma/mlx5_user_ioctl_cmds.h",
        "rdma/rdma_user_ioctl_cmds.h",
    ];
    let out_dir = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    bindgen::builder()
        .header_contents("abi.h", &headers.map(|header| format!("#include <{header}>\n")).concat())
        .allowlist_type("ib_uverbs_.*|mlx5_ib_.*|mlx5_lib_caps")
        .allowlist_type("ibv_(qp|qp_attr_mask|port_state|mtu|atomic_cap|access_flags|event_type)")
        .allowlist_var("MLX5_(OPCODE|CQE|WQE_CTRL|INLINE|INVALID|EXTENDED|QP_FLAG|SND)_.*")
        .allowlist_var("IBV_LINK_LAYER_.*|IB_USER_VERBS_.*|UVERBS_ATTR_F_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()
        .expect("the headers of libibverbs-dev are installed")
        .write_to_file(format!("{out_dir}/abi.rs"))
        .expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
}
