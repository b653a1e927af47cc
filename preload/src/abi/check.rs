//! Has the C compiler compare our declarations with the system's headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

/// A struct as we declare it.
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Structs that later releases of rdma-core may lengthen.
const GROWING: [&str; 6] = [
    "struct verbs_context",
    "struct ibv_port_attr",
    "struct ibv_device_attr_ex",
    "struct ibv_qp_ex",
    "struct ibv_cq_ex",
    "struct ibv_qp_init_attr_ex",
];

/// Fields that Debian 12's headers do not have yet.
const RECENT: [&str; 1] = ["wr_flush"];

fn compile(source: &str) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = compiler.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(source.as_bytes()));
        compiler.wait_with_output().unwrap()
    });
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

/// Panics unless `header` agrees with every size, offset and value.
pub fn against(header: &str, layouts: &[Layout], constants: &[(&str, i64)]) {
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    if compile(&source).is_err() {
        return test_support::skip(&format!("{header} is not installed; tests/run installs it"));
    }
    let mut claim = |claim: String| writeln!(source, "_Static_assert({claim}, \"\");").unwrap();
    for Layout { name, size, fields } in layouts {
        let recent = fields.iter().position(|(field, ..)| RECENT.contains(field));
        let (size, fields) = recent.map_or((*size, *fields), |at| (fields[at].1, &fields[..at]));
        claim(format!("sizeof({name}) {} {size}", if GROWING.contains(name) { ">=" } else { "==" }));
        // This one grows at its front.
        let added =
            if *name == "struct verbs_context" { format!("sizeof({name}) - {size}") } else { "0".into() };
        for (field, offset, size) in fields {
            let field = field.trim_start_matches("r#");
            claim(format!("offsetof({name}, {field}) == {added} + {offset}"));
            claim(format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    for (name, value) in constants {
        claim(format!("{name} == {value}"));
    }
    compile(&source).unwrap_or_else(|errors| panic!("{header} disagrees:\n{errors}"));
}

#[test]
fn structs_and_constants_match_verbs_h() {
    against("infiniband/verbs.h", super::device::LAYOUTS, super::constants::CONSTANTS);
    against("infiniband/verbs.h", super::queues::LAYOUTS, &[]);
}

/// These pass through with no table, so adverb must number them as libibverbs does.
#[test]
fn adverb_numbers_things_as_verbs_h_does() {
    use adverb::{
        Access, CompletionFlags, CompletionKind, EventKind, Op, QpState, QpType, SendFlags, Sge, Status,
        WindowType,
    };
    use std::mem::offset_of;

    let numbers = [
        ("IBV_ACCESS_LOCAL_WRITE", Access::LOCAL_WRITE.bits()),
        ("IBV_ACCESS_REMOTE_WRITE", Access::REMOTE_WRITE.bits()),
        ("IBV_ACCESS_REMOTE_READ", Access::REMOTE_READ.bits()),
        ("IBV_ACCESS_REMOTE_ATOMIC", Access::REMOTE_ATOMIC.bits()),
        ("IBV_ACCESS_MW_BIND", Access::WINDOW_BIND.bits()),
        ("IBV_MW_TYPE_1", WindowType::One as u32),
        ("IBV_MW_TYPE_2", WindowType::Two as u32),
        ("IBV_WR_LOCAL_INV", Op::LOCAL_INVALIDATE.0),
        ("IBV_WR_BIND_MW", Op::BIND_WINDOW.0),
        ("IBV_WR_SEND_WITH_INV", Op::SEND_WITH_INVALIDATE.0),
        ("IBV_WR_ATOMIC_WRITE", Op::ATOMIC_WRITE.0),
        ("IBV_QP_EX_WITH_LOCAL_INV", 1 << Op::LOCAL_INVALIDATE.0),
        ("IBV_QP_EX_WITH_BIND_MW", 1 << Op::BIND_WINDOW.0),
        ("IBV_QP_EX_WITH_SEND_WITH_INV", 1 << Op::SEND_WITH_INVALIDATE.0),
        ("IBV_WC_BIND_MW", CompletionKind::BIND_WINDOW.0),
        ("IBV_WC_LOCAL_INV", CompletionKind::LOCAL_INVALIDATE.0),
        ("IBV_WC_ATOMIC_WRITE", CompletionKind::ATOMIC_WRITE.0),
        ("IBV_WC_WITH_INV", CompletionFlags::INVALIDATED.bits()),
        ("IBV_WC_MW_BIND_ERR", Status::WINDOW.0),
        ("IBV_QPT_RC", QpType::Rc as u32),
        ("IBV_QPT_UC", QpType::Uc as u32),
        ("IBV_QPT_UD", QpType::Ud as u32),
        ("IBV_QPS_RESET", QpState::Reset as u32),
        ("IBV_QPS_INIT", QpState::Init as u32),
        ("IBV_QPS_RTR", QpState::ReadyToReceive as u32),
        ("IBV_QPS_RTS", QpState::ReadyToSend as u32),
        ("IBV_QPS_SQE", QpState::SendQueueError as u32),
        ("IBV_QPS_ERR", QpState::Error as u32),
        ("IBV_WR_RDMA_WRITE", Op::WRITE.0),
        ("IBV_WR_RDMA_WRITE_WITH_IMM", Op::WRITE_WITH_IMMEDIATE.0),
        ("IBV_WR_SEND", Op::SEND.0),
        ("IBV_WR_SEND_WITH_IMM", Op::SEND_WITH_IMMEDIATE.0),
        ("IBV_WR_RDMA_READ", Op::READ.0),
        ("IBV_WR_ATOMIC_CMP_AND_SWP", Op::COMPARE_SWAP.0),
        ("IBV_WR_ATOMIC_FETCH_AND_ADD", Op::FETCH_ADD.0),
        ("IBV_QP_EX_WITH_RDMA_WRITE", 1 << Op::WRITE.0),
        ("IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM", 1 << Op::WRITE_WITH_IMMEDIATE.0),
        ("IBV_QP_EX_WITH_SEND", 1 << Op::SEND.0),
        ("IBV_QP_EX_WITH_SEND_WITH_IMM", 1 << Op::SEND_WITH_IMMEDIATE.0),
        ("IBV_QP_EX_WITH_RDMA_READ", 1 << Op::READ.0),
        ("IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP", 1 << Op::COMPARE_SWAP.0),
        ("IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD", 1 << Op::FETCH_ADD.0),
        ("IBV_SEND_FENCE", SendFlags::FENCE.bits()),
        ("IBV_SEND_SIGNALED", SendFlags::SIGNALED.bits()),
        ("IBV_SEND_SOLICITED", SendFlags::SOLICITED.bits()),
        ("IBV_SEND_INLINE", SendFlags::INLINE.bits()),
        ("IBV_WC_SEND", CompletionKind::SEND.0),
        ("IBV_WC_RDMA_WRITE", CompletionKind::WRITE.0),
        ("IBV_WC_RDMA_READ", CompletionKind::READ.0),
        ("IBV_WC_COMP_SWAP", CompletionKind::COMPARE_SWAP.0),
        ("IBV_WC_FETCH_ADD", CompletionKind::FETCH_ADD.0),
        ("IBV_WC_RECV", CompletionKind::RECV.0),
        ("IBV_WC_RECV_RDMA_WITH_IMM", CompletionKind::RECV_WRITE.0),
        ("IBV_WC_GRH", CompletionFlags::GRH.bits()),
        ("IBV_WC_WITH_IMM", CompletionFlags::IMMEDIATE.bits()),
        ("IBV_WC_SUCCESS", Status::SUCCESS.0),
        ("IBV_WC_LOC_LEN_ERR", Status::LOCAL_LENGTH.0),
        ("IBV_WC_LOC_QP_OP_ERR", Status::LOCAL_OPERATION.0),
        ("IBV_WC_LOC_PROT_ERR", Status::LOCAL_PROTECTION.0),
        ("IBV_WC_WR_FLUSH_ERR", Status::FLUSHED.0),
        ("IBV_WC_BAD_RESP_ERR", Status::BAD_RESPONSE.0),
        ("IBV_WC_LOC_ACCESS_ERR", Status::LOCAL_ACCESS.0),
        ("IBV_WC_REM_INV_REQ_ERR", Status::REMOTE_INVALID_REQUEST.0),
        ("IBV_WC_REM_ACCESS_ERR", Status::REMOTE_ACCESS.0),
        ("IBV_WC_REM_OP_ERR", Status::REMOTE_OPERATION.0),
        ("IBV_WC_RETRY_EXC_ERR", Status::RETRY_EXCEEDED.0),
        ("IBV_WC_RNR_RETRY_EXC_ERR", Status::RNR_RETRY_EXCEEDED.0),
        ("IBV_WC_GENERAL_ERR", Status::GENERAL.0),
        ("IBV_EVENT_CQ_ERR", EventKind::CQ_ERROR.0),
        ("IBV_EVENT_QP_FATAL", EventKind::QP_FATAL.0),
        ("IBV_EVENT_QP_REQ_ERR", EventKind::QP_INVALID_REQUEST.0),
        ("IBV_EVENT_QP_ACCESS_ERR", EventKind::QP_ACCESS.0),
        ("IBV_EVENT_COMM_EST", EventKind::ESTABLISHED.0),
        ("IBV_EVENT_DEVICE_FATAL", EventKind::DEVICE_FATAL.0),
        ("IBV_EVENT_PORT_ACTIVE", EventKind::PORT_ACTIVE.0),
        ("IBV_EVENT_PORT_ERR", EventKind::PORT_ERROR.0),
        ("IBV_EVENT_SRQ_ERR", EventKind::SRQ_ERROR.0),
        ("IBV_EVENT_SRQ_LIMIT_REACHED", EventKind::SRQ_LIMIT.0),
        ("IBV_EVENT_QP_LAST_WQE_REACHED", EventKind::LAST_RECEIVE.0),
    ];
    const SGE: Layout = Layout {
        name: "struct ibv_sge",
        size: size_of::<Sge>(),
        fields: &[
            ("addr", offset_of!(Sge, address), 8),
            ("length", offset_of!(Sge, length), 4),
            ("lkey", offset_of!(Sge, lkey), 4),
        ],
    };
    against("infiniband/verbs.h", &[SGE], &numbers.map(|(name, number)| (name, number.into())));
}
