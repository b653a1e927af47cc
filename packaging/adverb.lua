-- A Wireshark dissector for the channel, the wire between two adverb devices. docs/wire.md specifies it.
--
-- Filter on `adverb`. A frame is listed in the datagram that makes its headers readable, which after a loss is the
-- one that fills the hole. Checks are shown and not verified: `adverb analyze` does that.

local adverb = Proto("adverb", "adverb channel")

local ROCE_PORT = 4791
local DATAGRAM, HELLO, CLOSED = 0xc0, 0xc1, 0xc2
local BTH_LEN, HEADER_LEN, SACK_LEN, CHECK_LEN, HELLO_LEN = 12, 32, 32, 4, 60
local MAX_PAYLOAD, MAX_UNACKNOWLEDGED = 16384, 8 * 1024 * 1024
-- A stream whose first datagram in the capture has at most this number is followed from its very start.
local EARLY_NUMBERS = 16

-- Each opcode's name, and its headers after the BTH (InfiniBand specification, section 9.2.1).
local OPCODES = {
  [0] = { "Send First" },
  { "Send Middle" },
  { "Send Last" },
  { "Send Last with Immediate", "immediate" },
  { "Send Only" },
  { "Send Only with Immediate", "immediate" },
  { "Write First", "reth" },
  { "Write Middle" },
  { "Write Last" },
  { "Write Last with Immediate", "immediate" },
  { "Write Only", "reth" },
  { "Write Only with Immediate", "reth", "immediate" },
  { "Read Request", "reth" },
  { "Read Response First", "aeth" },
  { "Read Response Middle" },
  { "Read Response Last", "aeth" },
  { "Read Response Only", "aeth" },
  { "Acknowledge", "aeth" },
  { "Atomic Acknowledge", "aeth", "original" },
  { "Compare Swap", "atomic" },
  { "Fetch Add", "atomic" },
  [22] = { "Send Last with Invalidate", "invalidate" },
  [23] = { "Send Only with Invalidate", "invalidate" },
  [29] = { "Atomic Write", "reth" },
  [CLOSED] = { "Closed" },
}
local NAKS = { [0] = "sequence", "invalid request", "remote access", "remote operation" }

local fields = {}

-- Declares a row of fields. Each is a name, a label and a length, with a base or names of values if it is no plain
-- number. One with no name is skipped.
local function layout(prefix, rows)
  local kinds = { ProtoField.uint8, ProtoField.uint16, ProtoField.uint24, ProtoField.uint32, [8] = ProtoField.uint64 }
  local result = { length = 0 }
  for _, row in ipairs(rows) do
    if row[1] ~= "" then
      local name = "adverb." .. prefix .. row[1]
      fields[name] = fields[name] or kinds[row[3]](name, row[2], row.base or base.DEC, row.names)
      result[#result + 1] = { field = fields[name], at = result.length, length = row[3], flags = row.flags }
    end
    result.length = result.length + row[3]
  end
  return result
end

local function flags(prefix, rows)
  local result = {}
  for index, row in ipairs(rows) do
    local name = "adverb." .. prefix .. row[1]
    fields[name] = ProtoField.bool(name, row[2], 8, nil, row[3])
    result[index] = fields[name]
  end
  return result
end

local function skip(length) return { "", "", length } end

local opcode_row = { "opcode", "Opcode", 1, base = base.HEX, names = { [DATAGRAM] = "Datagram", [HELLO] = "Hello" } }
local HEADER = layout("", {
  opcode_row, skip(4),
  { "channel", "Receiver's channel number", 3 },
  { "flags", "Flags", 1, base = base.HEX, flags = flags("flags.", {
    { "ack_request", "Acknowledge at once", 0x80 }, { "sack", "SACK present", 0x40 }, { "probe", "Probe", 0x20 },
  }) },
  { "number", "Datagram number", 3 },
  { "length", "Length", 2 },
  { "grant", "Grant (KiB)", 2 },
  { "offset", "Stream offset", 4 },
  { "ack.offset", "Arrived up to offset", 4 },
  { "ack.marks", "Congestion marks", 1 },
  { "ack.number", "Highest number seen", 3 },
  { "ack.delay", "Microseconds since", 2 },
  { "ack.needless", "Needless retransmissions", 1 }, skip(1),
})
local GREETING = layout("", {
  opcode_row, skip(7),
  { "hello.flags", "Flags", 1, base = base.HEX, flags = flags("hello.", {
    { "answer", "Answer", 0x40 }, { "absent", "Absent", 0x20 }, { "alternate", "Alternate", 0x10 },
  }) }, skip(3),
  { "length", "Length", 2 },
  { "hello.version", "Version", 1 }, skip(1),
  { "hello.token", "Token", 8, base = base.HEX },
  { "hello.echo", "Echo", 8, base = base.HEX },
  { "hello.device", "Device ID", 8, base = base.HEX },
  { "hello.port", "Sender's port", 2 },
  { "hello.answered", "Length of the hello answered", 2 },
  { "hello.channel", "Sender's channel number", 4 },
  { "grant", "Grant (KiB)", 2 },
  { "hello.largest", "Longest datagram accepted", 2 },
})

local opcode_names = {}
for code, opcode in pairs(OPCODES) do opcode_names[code] = opcode[1] end
local address_row, rkey_row = { "address", "Address", 8, base = base.HEX }, { "rkey", "Remote key", 4, base = base.HEX }
local PARTS = {
  bth = layout("frame.", {
    { "opcode", "Opcode", 1, names = opcode_names }, skip(1),
    { "length", "Payload length", 2 }, skip(1),
    { "qp", "Queue pair", 3, base = base.HEX }, skip(1),
    { "psn", "PSN", 3 },
  }),
  reth = layout("frame.", { address_row, rkey_row, { "dma_length", "DMA length", 4 } }),
  atomic = layout("frame.", { address_row, rkey_row, { "swap_add", "Swap or add", 8 }, { "compare", "Compare", 8 } }),
  aeth = layout("frame.", { { "syndrome", "Syndrome", 1, base = base.HEX }, { "msn", "MSN", 3 } }),
  original = layout("frame.", { { "original", "Original value", 8 } }),
  immediate = layout("frame.", { { "immediate", "Immediate data", 4, base = base.HEX } }),
  invalidate = layout("frame.", { { "invalidate", "Key to invalidate", 4, base = base.HEX } }),
}
for _, opcode in pairs(OPCODES) do
  opcode.length = BTH_LEN
  for index = 2, #opcode do opcode.length = opcode.length + PARTS[opcode[index]].length end
end

fields.sack = ProtoField.bytes("adverb.sack", "SACK")
fields.stream = ProtoField.bytes("adverb.stream", "Bytes of the stream")
fields.check = ProtoField.uint32("adverb.check", "Check", base.HEX)
fields.frame = ProtoField.none("adverb.frame", "Frame")
adverb.fields = fields

local function expert_note(name, text, severity)
  return ProtoExpert.new("adverb." .. name, text, expert.group.SEQUENCE, severity)
end
local notes = {
  retransmission = expert_note("retransmission", "Bytes of the stream sent again", expert.severity.NOTE),
  gap = expert_note("gap", "Earlier datagrams are missing", expert.severity.WARN),
  late = expert_note("late", "It came after later datagrams", expert.severity.NOTE),
  nak = expert_note("nak", "A request was refused", expert.severity.WARN),
}
adverb.experts = notes

-- The big-endian number at a position, counted from 0, in a string.
local function number(bytes, at, length)
  local value = 0
  for index = at + 1, at + length do value = value * 256 + bytes:byte(index) end
  return value
end

-- How far `value` lies ahead of `from`, where both wrap at `modulus`.
local function lead(value, from, modulus)
  return math.floor((value - from + modulus / 2) % modulus - modulus / 2)
end

-- Following streams. Wireshark shows packets in any order, so the first pass keeps what it found in each.

local streams, found

function adverb.init()
  streams, found = {}, {}
end

-- The length of the frame that could start at `at` in `bytes`. An adverb queue pair's number has its top bits set.
local function guess(bytes, at)
  local code, flags_byte, _, _, _, queue_pair = bytes:byte(at + 1, at + 6)
  if at + BTH_LEN > #bytes or not OPCODES[code] or flags_byte % 128 ~= 0 or queue_pair < 0xc0 then return nil end
  return number(bytes, at + 2, 2) <= MAX_PAYLOAD and OPCODES[code].length + number(bytes, at + 2, 2) or nil
end

-- Whether an earlier frame with another PSN had the same queue pairs. It remembers this one.
local function is_familiar(stream, bytes, at)
  local name, psn = bytes:sub(at + 5, at + 8), bytes:sub(at + 10, at + 12)
  stream.seen[name] = stream.seen[name] or psn
  return stream.seen[name] ~= psn
end

-- Where the first frame starts in the `length` bytes that `bytes` begins. Payload can look like one, so it takes more
-- proof: it is familiar, it is all of the datagram, or another follows it.
local function search(stream, bytes, length)
  for at = 0, #bytes - BTH_LEN do
    local frame_len = guess(bytes, at)
    if frame_len and (is_familiar(stream, bytes, at) or at == 0 and frame_len == length or guess(bytes, at + frame_len)) then
      return at
    end
  end
end

-- Reads the stream's next `length` bytes, of which `bytes` were captured, and adds the frames in them to `frames`.
local function deframe(stream, bytes, length, frames)
  local at = 0
  while at < length do
    if stream.payload_left > 0 then
      local used = math.min(stream.payload_left, length - at)
      stream.payload_left, at = stream.payload_left - used, at + used
    elseif at >= #bytes then
      stream.head, at = nil, length
    elseif not stream.head then
      local start = search(stream, bytes:sub(at + 1), length - at)
      stream.head, at = start and "", start and at + start or #bytes
    else
      local opcode = OPCODES[stream.head:byte(1) or bytes:byte(at + 1)]
      local more = bytes:sub(at + 1, at + (opcode and opcode.length - #stream.head or 1))
      stream.head, at = opcode and stream.head .. more, at + #more
      if opcode and #stream.head == opcode.length then
        is_familiar(stream, stream.head, 0)
        frames[#frames + 1] = { head = stream.head, position = stream.next + at - opcode.length }
        stream.payload_left, stream.head = number(stream.head, 2, 2), ""
      end
    end
  end
  stream.next = stream.next + length
end

-- Deframes the pieces whose turn has come, and gives up on holes that end before `limit`.
local function release(stream, limit, frames)
  local held = stream.held
  while held[1] and held[1].start <= math.max(stream.next, limit) do
    local piece = table.remove(held, 1)
    deframe(stream, "", math.max(piece.start - stream.next, 0), frames)
    local old = stream.next - piece.start
    deframe(stream, piece.bytes:sub(old + 1), math.max(piece.length - old, 0), frames)
  end
end

-- Returns where a datagram's payload stands in its stream, the frames that it makes readable, and any note on it.
local function follow(key, datagram_number, offset, bytes, length, hides_more)
  local stream = streams[key]
  local starts_again = stream and datagram_number == 1 and offset == 0 and stream.number > EARLY_NUMBERS
  if not stream or starts_again then
    local is_early = datagram_number <= EARLY_NUMBERS and offset < MAX_UNACKNOWLEDGED
    local start = is_early and 0 or offset
    stream = { next = start, highest = start, number = datagram_number - 1, held = {}, seen = {}, payload_left = 0 }
    stream.head = is_early and "" or nil
    streams[key] = stream
  end
  local start, step = stream.next + lead(offset, stream.next, 2 ^ 32), lead(datagram_number, stream.number, 2 ^ 24)
  local result = { start = start, frames = {} }
  result.note = step < 0 and "late" or step > 0 and start < stream.highest and "retransmission"
    or step > 1 and not stream.blind and "gap" or nil
  stream.number, stream.highest = stream.number + math.max(step, 0), math.max(stream.highest, start + length)

  local place = #stream.held + 1
  while place > 1 and stream.held[place - 1].start > start do place = place - 1 end
  table.insert(stream.held, place, { start = start, bytes = bytes, length = length })
  release(stream, stream.highest - (stream.blind and 0 or MAX_UNACKNOWLEDGED), result.frames)
  stream.blind = hides_more
  return result
end

-- Showing packets.

local function show(tree, rows, tvb, at)
  for _, row in ipairs(rows) do
    local range = tvb(at + row.at, row.length)
    local item = tree:add(row.field, range)
    for _, flag in ipairs(row.flags or {}) do item:add(flag, range) end
  end
end

-- `at` is the place of its headers in `tvb`, if they are all there. Returns its name.
local function show_frame(tree, head, tvb, at)
  if not at then
    local hex = head:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end)
    tvb, at = ByteArray.new(hex):tvb("Frame headers"), 0
  end
  local opcode = OPCODES[head:byte(1)]
  local name, item, used = opcode[1], tree:add(fields.frame, tvb(at, #head)), BTH_LEN
  show(item, PARTS.bth, tvb, at)
  for index = 2, #opcode do
    show(item, PARTS[opcode[index]], tvb, at + used)
    used = used + PARTS[opcode[index]].length
  end
  local syndrome = opcode[2] == "aeth" and head:byte(BTH_LEN + 1) % 128 or 0
  if syndrome >= 32 then
    name = syndrome < 64 and "RNR NAK" or ("NAK (%s)"):format(NAKS[syndrome - 96] or "other")
    item:add_proto_expert_info(notes.nak)
  end
  item:append_text((": %s, QP 0x%06x, PSN %d, %d bytes"):format(name, number(head, 5, 3), number(head, 9, 3), number(head, 2, 2)))
  return name
end

-- Adds the names of what the datagram at `at` holds to `names`.
local function show_datagram(tree, tvb, pinfo, at, length, names)
  local header = tvb:raw(at, HEADER_LEN)
  show(tree, HEADER, tvb, at)
  tree:append_text((", datagram %d"):format(number(header, 9, 3)))
  local start, stop = at + HEADER_LEN, at + length - CHECK_LEN
  if header:byte(9) % 128 >= 0x40 then
    if start + SACK_LEN <= tvb:len() then tree:add(fields.sack, tvb(start, SACK_LEN)) end
    start = start + SACK_LEN
  end
  if start < stop then
    local captured = math.max(math.min(stop, tvb:len()) - start, 0)
    local id = pinfo.number .. ":" .. at
    if not found[id] then
      local key = ("%s %s %d %d"):format(tostring(pinfo.src), tostring(pinfo.dst), pinfo.dst_port, number(header, 5, 3))
      local hides_more = at + length < tvb:reported_len() and at + length + HEADER_LEN > tvb:len()
      local bytes = captured > 0 and tvb:raw(start, captured) or ""
      found[id] = follow(key, number(header, 9, 3), number(header, 16, 4), bytes, stop - start, hides_more)
    end
    if captured > 0 then tree:add(fields.stream, tvb(start, captured)) end
    if found[id].note then tree:add_proto_expert_info(notes[found[id].note]) end
    for _, frame in ipairs(found[id].frames) do
      local within = frame.position - found[id].start
      local is_here = within >= 0 and within + #frame.head <= captured
      names[#names + 1] = show_frame(tree, frame.head, tvb, is_here and start + within or nil)
    end
  end
  if at + length <= tvb:len() then tree:add_le(fields.check, tvb(stop, CHECK_LEN)) end
  names.fallback = start < stop and "Payload" or names.fallback or "Bare ACK"
end

-- The opcode and length of the datagram or hello at `at`, if there is one and its fields were captured.
local function recognise(tvb, at)
  if at + HEADER_LEN > tvb:len() then return nil end
  local head = tvb:raw(at, HEADER_LEN)
  local code, length = head:byte(1), number(head, 12, 2)
  local is_sound = code == DATAGRAM and length >= HEADER_LEN + CHECK_LEN
    or code == HELLO and length >= HELLO_LEN and at + GREETING.length <= tvb:len()
  if is_sound and number(head, 1, 3) == 0xffff and at + length <= tvb:reported_len() then return code, length end
end

-- `3 Send Only, Acknowledge`.
local function summarise(names)
  local counts, order = {}, {}
  for _, name in ipairs(names) do
    if not counts[name] then order[#order + 1] = name end
    counts[name] = (counts[name] or 0) + 1
  end
  for index, name in ipairs(order) do
    if counts[name] > 1 then order[index] = counts[name] .. " " .. name end
  end
  return #order > 0 and table.concat(order, ", ") or names.fallback
end

-- GSO and GRO put many datagrams in one UDP packet. Returns false if it starts with none.
local function dissect(tvb, pinfo, root)
  local at, names = 0, {}
  local code, length = recognise(tvb, at)
  if not code then return false end
  while code do
    local tree = root:add(adverb, tvb(at, math.min(length, tvb:len() - at)))
    if code == HELLO then
      show(tree:append_text(", hello"), GREETING, tvb, at)
      names[#names + 1] = "Hello"
    else
      show_datagram(tree, tvb, pinfo, at, length, names)
    end
    at = at + length
    code, length = recognise(tvb, at)
  end
  pinfo.cols.protocol = "adverb"
  pinfo.cols.info = summarise(names)
  return true
end

-- Standard RoCEv2 shares the port, and keeps its own dissector.
local udp_ports = DissectorTable.get("udp.port")
local roce = udp_ports:get_dissector(ROCE_PORT) or Dissector.get("data")

function adverb.dissector(tvb, pinfo, root)
  if not dissect(tvb, pinfo, root) then roce:call(tvb, pinfo, root) end
end

udp_ports:add(ROCE_PORT, adverb)
adverb:register_heuristic("udp", dissect)
