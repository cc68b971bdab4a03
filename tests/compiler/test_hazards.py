"""The listings are cut down from cubins in which ptxas 12.8 made these faults."""

from grpedge.compiler.hazards import find_hazard


def listing(*instructions):
    return "\n".join(f"  /*{16 * index:04x}*/  {text} ;  /* 0x0 */" for index, text in enumerate(instructions))


def loop(left_in_flight):
    return listing(
        "LDSM.16.M88.4 R64, [R22]",
        "LDSM.16.M88.4 R56, [R20]",
        "HGMMA.64x32x16.F32.BF16 R40, R64, gdesc[UR12], R40, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "HGMMA.64x32x16.F32.BF16 R40, R56, gdesc[UR16], R40, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x}",
        "@!P4 BRA 0x0",
        "EXIT",
    )


def descriptor(first):
    return listing(
        first, "UIADD3 UR4, UP0, UR45, 0x40, URZ", "HGMMA.64x32x16.F32 R72, R32, gdesc[UR4].tnspB, R72, gsb0", "EXIT"
    )


def test_an_operand_that_the_next_step_of_a_loop_overwrites():
    assert find_hazard(loop(1)) == "LDSM at 0x10 overwrites R56, which HGMMA may still be reading"
    assert not find_hazard(loop(0))


def test_a_descriptor_from_a_register_that_was_never_set():
    assert find_hazard(descriptor("UMOV UR44, 0x400")) == "UIADD3 at 0x10 reads UR45, which nothing has set"
    assert not find_hazard(descriptor("ULDC.64 UR44, c[0x0][0x230]"))
    assert not find_hazard(descriptor("UPRMT UR45, UR9, 0x3340, UR45"))
