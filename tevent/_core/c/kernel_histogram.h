/* Counts a block's elements by sign and binade. A part of kernel_body.h.

   An element's code is its sign and exponent bits. One pass over the block counts a window of 32 binades:
   for each sign, an element becomes a word with at most one bit set, and carry-save adders sum the words,
   all 32 bit positions at once. The first window ends at the largest magnitude, and nearly always holds
   every element but the zeros. What is left goes to further windows if it is much. The last strays are
   counted one by one. */
#define WINDOW 32
#define WORDS (VECTOR_BYTES / 4) /* elements in a vector */
#define GROUP 16                 /* vectors that go through the adders together */
#define MOST_WINDOWS 4
/* So many of `count` elements are counted sooner one by one than by another window. */
#define FEW(count) (96 + (int)(count) / 8)

/* Half precision is read as float32, in which a float16 is never subnormal. */
#define FRACTION_BITS(encoding) ((encoding) == TE_F64 ? 20 : 23) /* in the leading 32 */
#define SIGN_CODE(encoding) (1 << (31 - FRACTION_BITS(encoding)))
#define KEY_LESS_EXPONENT(encoding) ((encoding) == TE_F64 ? 52 : 948)

/* The leading 32 bits of each element. */
INLINE u32s load_words(te_encoding encoding, const char *data, int v) {
    if (encoding != TE_F64) return (u32s)load_F32(encoding, data, v);
    return (u32s)((u64s)load_bits(data, 2 * v) >> 32 | ((u64s)load_bits(data, 2 * v + 1) & ~0ull << 32));
}

/* 1 << place, or 0 for a place past 31. */
INLINE u32s one_hot(u32s place) {
#ifdef ONE_HOT
    return (u32s)ONE_HOT(place);
#else
    return ((u32s)(place < 32) & 1) << (place & 31);
#endif
}

/* Adds two words to the binary digit `digit` in each bit position, and returns the carries. */
INLINE u32s add_pair(u32s *digit, u32s a, u32s b) {
#ifdef BY_TABLE /* any function of three bits, given by its truth table, in one instruction */
    *digit = (u32s)BY_TABLE(0x96, *digit, a, b);
    return (u32s)BY_TABLE(0xd4, a, b, *digit);
#else
    u32s odd = a ^ b, carries = (odd & *digit) | (a & b);
    *digit ^= odd;
    return carries;
#endif
}

INLINE u32s add_four(u32s digits[2], const u32s words[4]) {
    u32s first = add_pair(digits, words[0], words[1]);
    return add_pair(digits + 1, first, add_pair(digits, words[2], words[3]));
}

INLINE u32s add_group(u32s digits[4], const u32s words[GROUP]) {
    u32s fours[4];
    UNROLLED for (int i = 0; i < 4; i++) fours[i] = add_four(digits, words + 4 * i);
    return add_four(digits + 2, fours);
}

/* Adds byte i of every lane, times `weight`, to bins[8 * i * stride]. Returns the total. */
INLINE int add_bytes(u32s bytes, uint64_t weight, int64_t *bins, ptrdiff_t stride) {
    u64s even = (u64s)(bytes & 0x00ff00ff), odd = (u64s)(bytes >> 8 & 0x00ff00ff);
    u64s pairs = ((even + (even >> 32)) & UINT32_MAX) | ((odd + (odd << 32)) & ~0ull << 32);
    uint64_t sums = 0; /* four of 16 bits, which is room for a block */
    for (int i = 0; i < VECTOR_BYTES / 8; i++) sums += pairs[i];
    sums *= weight;
    bins[0] += sums & 0xffff;
    bins[16 * stride] += sums >> 16 & 0xffff;
    bins[8 * stride] += sums >> 32 & 0xffff;
    bins[24 * stride] += sums >> 48;
    return (int)(sums * 0x0001000100010001 >> 48);
}

/* Transposes each square of 8 by 8 bits. What bit b of the digits spelled is then a byte of digit b % 8. */
INLINE void transpose(u32s digits[8]) {
    UNROLLED for (int level = 0; level < 3; level++) {
        const uint32_t span = 1u << level, mask = level == 0 ? 0x55555555 : level == 1 ? 0x33333333 : 0x0f0f0f0f;
        UNROLLED for (uint32_t i = 0; i < 8; i++) {
            if (i & span) continue;
            u32s swapped = (digits[i] >> span ^ digits[i + span]) & mask;
            digits[i + span] ^= swapped;
            digits[i] ^= swapped << span;
        }
    }
}

/* Counts the window from the exponent `first` on, in `groups` whole groups, and returns the total. With two
   `sides`, a constant, it counts both signs; with one, the sign `sign`. */
INLINE int count_window(te_encoding encoding, const char *data, size_t groups, int first, int sides, int sign,
                        int64_t *zero_bin) {
    const u32s zero = {0};
    u32s digits[2][8];
    uint32_t codes[2];
    int64_t *bins[2];
    int total = 0, signs[] = {sign, -sign};
    UNROLLED for (int side = 0; side < sides; side++) {
        UNROLLED for (int i = 0; i < 8; i++) digits[side][i] = zero;
        codes[side] = (uint32_t)(signs[side] > 0 ? first : first + SIGN_CODE(encoding));
        bins[side] = zero_bin + signs[side] * (first + KEY_LESS_EXPONENT(encoding));
    }

    while (groups) {
        u32s sixteens[2][GROUP], fours[2][4], words[4];
        for (int i = 0; i < GROUP; i++) {
            sixteens[0][i] = sixteens[1][i] = zero;
            if (!groups) continue;
            UNROLLED for (int four = 0; four < 4; four++) {
                UNROLLED for (int side = 0; side < sides; side++) {
                    UNROLLED for (int v = 0; v < 4; v++) {
                        u32s code = load_words(encoding, data, 4 * four + v) >> FRACTION_BITS(encoding);
                        words[v] = one_hot(code - codes[side]);
                    }
                    fours[side][four] = add_four(digits[side], words);
                }
            }
            UNROLLED for (int side = 0; side < sides; side++)
                sixteens[side][i] = add_four(digits[side] + 2, fours[side]);
            data += GROUP * WORDS * SIZE_OF(encoding);
            groups--;
        }
        UNROLLED for (int side = 0; side < sides; side++) {
            u32s overflow = add_group(digits[side] + 4, sixteens[side]);
            if (!lane_bits(overflow != 0)) continue;
            for (int bit = 0; bit < 8; bit++)
                total += add_bytes(overflow >> bit & 0x01010101, 256, bins[side] + bit * signs[side], signs[side]);
        }
    }
    UNROLLED for (int side = 0; side < sides; side++) {
        transpose(digits[side]);
        UNROLLED for (int bit = 0; bit < 8; bit++)
            total += add_bytes(digits[side][bit], 1, bins[side] + bit * signs[side], signs[side]);
    }
    return total;
}

/* The highest exponent that occurs below `limit`, or 0. */
INLINE int highest_below(te_encoding encoding, const char *data, size_t groups, int limit) {
    f32s highest[4] = {{0}};
    for (size_t round = 0; round < groups * GROUP / 4; round++, data += 4 * WORDS * SIZE_OF(encoding)) {
        UNROLLED for (int v = 0; v < 4; v++) {
            i32s bits = (i32s)load_words(encoding, data, v) & INT32_MAX;
            /* Halved, so that no word reads as a NaN. Positive floats are ordered as their bits are. */
            highest[v] = MAX_F32(highest[v], (f32s)((bits & (bits < limit << FRACTION_BITS(encoding))) >> 1));
        }
    }
    i32s lanes = (i32s)TREE(MAX_F32, highest);
    int32_t most = 0;
    for (int i = 0; i < WORDS; i++) most = GREATER(most, lanes[i]);
    return most >> (FRACTION_BITS(encoding) - 1);
}

/* Each gives the keys of a vector's elements, and sets `is_stray` for those that are not zero and whose
   exponent is below `limit`. A subnormal's fraction, joined to 1 and less 1, is a normal number. */
INLINE i32s keys_F32(f32s x, int limit, i32s *is_stray) {
    f32s a = abs_F32(x);
    i32s lifted = (i32s)((f32s)((i32s)a | 127 << 23) - 1), is_subnormal = a < 0x1p-126f, sign = x < 0;
    i32s keys = ((i32s)a >> 23) + (((lifted >> 23) - 126) & is_subnormal) + KEY_LESS_EXPONENT(TE_F32);
    *is_stray = (a > 0) & (a < te_float_of_bits((uint32_t)limit << 23));
    return (keys ^ sign) - sign;
}

/* These are in every second lane. */
INLINE i32s keys_F64(f64s x, int limit, i32s *is_stray) {
    f64s a = abs_F64(x), bound = (f64s)((u64s){0} + ((uint64_t)limit << 52));
    u64s lifted = (u64s)((f64s)((u64s)a | 1023ull << 52) - 1), is_subnormal = (u64s)(a < 0x1p-1022);
    u64s keys = ((u64s)a >> 52) + (((lifted >> 52) - 1022) & is_subnormal) + KEY_LESS_EXPONENT(TE_F64);
    i32s sign = (i32s)(x < 0);
    *is_stray = (i32s)((u64s)(a > 0) & (u64s)(a < bound) & UINT32_MAX);
    return ((i32s)keys ^ sign) - sign;
}

INLINE i32s keys_of(te_encoding encoding, const char *data, int v, int limit, i32s *is_stray) {
    if (encoding == TE_F64) return keys_F64(load_F64(encoding, data, v), limit, is_stray);
    return keys_F32(load_F32(encoding, data, v), limit, is_stray);
}

/* Counts the strays in `size` bytes, until `expected` are found, and returns their number. It reads
   on to the end of a group. */
INLINE int count_strays(te_encoding encoding, const char *data, size_t size, int limit, int expected,
                        int64_t *zero_bin) {
    const size_t step = (encoding == TE_F64 ? 4 : SIZE_OF(encoding)) * 64;
    int found = 0;
    for (const char *end = data + size; found < expected && data < end; data += step) {
        i32s keys[64 / WORDS], is_stray;
        uint64_t strays = 0;
        UNROLLED for (int v = 0; v < 64 / WORDS; v++) {
            keys_of(encoding, data, v, limit, &is_stray);
            strays |= (uint64_t)lane_bits(is_stray) << v * WORDS;
        }
        if (!strays) continue;
        UNROLLED for (int v = 0; v < 64 / WORDS; v++) keys[v] = keys_of(encoding, data, v, limit, &is_stray);
        for (; strays; strays &= strays - 1, found++)
            zero_bin[(int32_t)te_u32_at((const char *)keys, (size_t)__builtin_ctzll(strays))]++;
    }
    return found;
}

INLINE void count_binades(te_encoding encoding, const char *data, size_t count, const te_block *block,
                          int64_t *histogram) {
    const size_t groups = count / (GROUP * WORDS), whole = groups * GROUP * WORDS;
    int64_t *zero_bin = histogram + TE_HISTOGRAM_ZERO;
    int left = block->finite - block->zeros;
    int limit = SIGN_CODE(encoding) - 1; /* the exponents from here on are done with; at first, Inf's */

    *zero_bin += block->zeros;
    if (count > whole) {
        char padded[GROUP * WORDS * sizeof(double)];
        size_t size = (count - whole) * SIZE_OF(encoding);
        memcpy(padded, data + whole * SIZE_OF(encoding), size);
        memset(padded + size, 0, sizeof padded - size);
        left -= count_strays(encoding, padded, size, limit, left, zero_bin);
    }

    double abs_max = GREATER(-block->min, block->max);
    int top = (int)(te_u64_at((const char *)&abs_max, 0) >> 52 & 0x7ff) + 52 - KEY_LESS_EXPONENT(encoding);
    for (int windows = 0; windows < MOST_WINDOWS && left > FEW(whole); windows++) {
        if (windows) top = highest_below(encoding, data, groups, limit);
        /* A window stays clear of what is done with, and of subnormals, which share one exponent. */
        int first = GREATER(LESSER(top + 1, limit) - WINDOW, 1), before = left;
        if (top < 1 || first + WINDOW > limit) break;
        if (block->min < 0 && block->max > 0)
            left -= count_window(encoding, data, groups, first, 2, 1, zero_bin);
        else
            left -= count_window(encoding, data, groups, first, 1, block->max > 0 ? 1 : -1, zero_bin);
        limit = first;
        if (windows && before - left < left) break; /* too thinly spread for windows */
    }

    count_strays(encoding, data, whole * SIZE_OF(encoding), limit, left, zero_bin);
}
