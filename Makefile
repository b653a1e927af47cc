# Builds and installs the C library, the adverb command and the drop-in. docs/install.md has the details.
#
#   make [all]       everything, into build/release
#   make lib         only libadverb.so and libadverb.a
#   make examples    the programs in c-examples (halo only where there is MPI)
#   make install     also: make uninstall
#   make dist        a source archive of the latest commit
#   make header abi  update include/adverb.h and tests/abi/frozen.txt after a change to src/ffi

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
# release or dev.
PROFILE ?= release
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
MPICXX ?= mpicxx

# yes or no: whether the library and the command can drive RDMA hardware.
libclang := $(LIBCLANG_PATH) $(wildcard $(foreach folder,/usr/lib/llvm*/lib* /usr/lib /usr/lib64,$(folder)/libclang.so* $(folder)/libclang-[0-9]*.so*))
VERBS ?= $(if $(strip $(libclang)),$(shell pkg-config --exists libibverbs librdmacm 2>/dev/null && echo yes || echo no),no)
ifeq ($(filter yes no,$(VERBS)),)
$(error VERBS is '$(VERBS)'; it takes yes or no)
endif
ifeq ($(filter release dev,$(PROFILE)),)
$(error PROFILE is '$(PROFILE)'; it takes release or dev)
endif

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)
SONAME := libadverb.so.0
out := build/$(PROFILE)
made := $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
verbs := $(if $(filter yes,$(VERBS)),--features verbs)
cargo_flags := --locked --profile $(PROFILE) --target-dir "$(CARGO_TARGET_DIR)"
# Real prerequisites keep cargo out of `sudo make install`.
sources_in = $(shell find $(1) -type f -not -path '*/target/*' 2>/dev/null)
library_sources := Makefile Cargo.toml Cargo.lock build.rs $(call sources_in,src) $(out)/verbs-$(VERBS)
examples := $(patsubst c-examples/%.c,$(out)/examples/%,$(wildcard c-examples/*.c))
examples += $(if $(shell command -v $(MPICXX)),$(out)/examples/halo)
example_flags = -Wall -Wextra -Werror $(CPPFLAGS) -Iinclude $< -o $@ $(LDFLAGS) -L$(out)/lib -Wl,-rpath,'$$ORIGIN/../lib' -ladverb

.PHONY: all lib examples install uninstall dist header abi clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

all: lib $(out)/bin/adverb $(out)/lib/libadverb_preload.so
ifeq ($(VERBS),yes)
	@echo "adverb $(VERSION) is built in $(out), with the devices udp, xdp, shm and verbs."
else
	@echo "adverb $(VERSION) is built in $(out), with the devices udp, xdp and shm."
	@echo "For RDMA hardware, install pkg-config, libibverbs-dev, librdmacm-dev and libclang-dev, and run make again."
endif

lib: $(out)/lib/libadverb.so

examples: $(examples)

$(out)/verbs-$(VERBS):
	@mkdir -p $(out)/bin $(out)/lib $(out)/examples && rm -f $(out)/verbs-* && touch $@

$(out)/lib/libadverb.so: $(library_sources)
	$(CARGO) rustc $(cargo_flags) -p adverb --lib --features capi $(verbs) --crate-type cdylib,staticlib \
		--message-format json-render-diagnostics -- -C link-arg=-Wl,-soname,$(SONAME) >$(out)/cargo.json
	@cp "$$(sed -n '/[#\/]adverb[@#]/s/.*"out_dir":"\([^"]*\)".*/\1/p' $(out)/cargo.json | tail -n 1)/adverb.h" $(out)
	@install -m 644 "$(made)/libadverb.a" $(@D)
	@install "$(made)/libadverb.so" $@.$(VERSION)
	@ln -sf libadverb.so.$(VERSION) $(@D)/$(SONAME) && ln -sf $(SONAME) $@

$(out)/bin/adverb: $(library_sources) $(call sources_in,bench)
	$(CARGO) build $(cargo_flags) -p adverb-bench $(verbs)
	@install "$(made)/adverb" $@
	@rm -rf $(out)/share && $@ generate $(out)/share

# On its own, so that it never gets the feature `verbs`: it stands in for libibverbs.
$(out)/lib/libadverb_preload.so: $(library_sources) $(call sources_in,preload)
	$(CARGO) build $(cargo_flags) -p adverb-preload
	@install "$(made)/libadverb_preload.so" $@

$(out)/examples/%: c-examples/%.c $(wildcard c-examples/*.h) include/adverb.h $(out)/lib/libadverb.so
	$(CC) -std=c99 $(CFLAGS) $(example_flags)

$(out)/examples/halo: c-examples/halo.cpp include/adverb.h $(out)/lib/libadverb.so
	$(MPICXX) -std=c++17 $(CXXFLAGS) $(example_flags)

export DESTDIR PREFIX BINDIR LIBDIR INCLUDEDIR DATADIR VERSION SONAME

install: all
	@VERBS=$(VERBS) packaging/install $(out)

uninstall:
	@packaging/install --remove

dist:
	@mkdir -p build
	git archive --prefix adverb-$(VERSION)/ -o build/adverb-$(VERSION).tar.gz HEAD

header: lib
	@cmp -s $(out)/adverb.h include/adverb.h || cp $(out)/adverb.h include/adverb.h

abi: header
	@tests/abi/check --extend $(out)/lib/libadverb.so

clean:
	rm -rf build
	$(CARGO) clean --target-dir "$(CARGO_TARGET_DIR)"
