/* Counts a block's elements by sign and binade. A part of kernel_body.h.

   An element's code is its sign and exponent bits. One pass over the block counts a window of 32 codes:
   each element becomes a word with at most one bit set, and carry-save adders sum the words, all 32 bit
   positions at once. The first windows end at the largest magnitude, and nearly always hold every element
   but the zeros. What is left goes to further windows if it is much, and else is counted one by one. */
#define WINDOW 32
#define WORDS (VECTOR_BYTES / 4) /* elements in a vector */
#define GROUP 16                 /* vectors that go through the adders together */
#define MOST_WINDOWS 4           /* for each sign */
#define FEW_ELEMENTS 256         /* fewer are not worth a window's fixed cost */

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
    u32s odd = a ^ b, carries = (odd & *digit) | (a & b);
    *digit ^= odd;
    return carries;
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

/* Adds to counts[b] `weight` times the number that bit b of `digits` spells, in each lane. */
INLINE void read_digits(const u32s *digits, int length, uint32_t weight, uint32_t counts[WINDOW]) {
    for (int bit = 0; bit < 8; bit++) {
        u32s bytes = {0};
        UNROLLED for (int i = length - 1; i >= 0; i--) bytes += bytes + (digits[i] >> bit & 0x01010101);
        for (int byte = 0; byte < 2; byte++) {
            u32s halves = bytes >> 8 * byte & 0x00ff00ff;
            uint32_t sums = 0;
            for (int i = 0; i < WORDS; i++) sums += halves[i];
            counts[8 * byte + bit] += weight * (sums & 0xffff);
            counts[8 * byte + bit + 16] += weight * (sums >> 16);
        }
    }
}

/* Counts the codes from `first` on, in `groups` whole groups. */
INLINE void count_window(te_encoding encoding, const char *data, size_t groups, uint32_t first,
                         uint32_t counts[WINDOW]) {
    u32s digits[8] = {{0}};
    while (groups) {
        u32s sixteens[GROUP], words[GROUP];
        int filled = 0;
        for (; groups && filled < GROUP; groups--, data += GROUP * WORDS * SIZE_OF(encoding)) {
            UNROLLED for (int v = 0; v < GROUP; v++)
                words[v] = one_hot((load_words(encoding, data, v) >> FRACTION_BITS(encoding)) - first);
            sixteens[filled++] = add_group(digits, words);
        }
        while (filled < GROUP) sixteens[filled++] = (u32s){0};
        u32s overflow = add_group(digits + 4, sixteens);
        if (any(overflow != 0)) read_digits(&overflow, 1, 256, counts);
    }
    read_digits(digits, 8, 1, counts);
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

/* Counts one by one the elements that are not zero and whose exponent is below `limit`. */
INLINE int count_singly(te_encoding encoding, const char *data, size_t count, int limit, int64_t *zero_bin) {
    const uint64_t bound = (uint64_t)(limit + KEY_LESS_EXPONENT(encoding) - 52) << 52; /* as a double */
    int counted = 0;
    for (size_t i = 0; i < count; i++) {
        double x = element_at(encoding, data, i);
        uint64_t bits = te_u64_at((const char *)&x, 0), magnitude = bits & INT64_MAX;
        int64_t key = (int64_t)(magnitude >> 52) + 52, sign = (int64_t)bits >> 63;
        int64_t wanted = magnitude - 1 < bound - 1;
        if (encoding == TE_F64 && magnitude - 1 < (1ull << 52) - 1) key = 64 - __builtin_clzll(magnitude);
        zero_bin[((key & -wanted) ^ sign) - sign] += wanted;
        counted += (int)wanted;
    }
    return counted;
}

/* Whether an element of four vectors is such as count_singly counts. */
INLINE int has_stray(te_encoding encoding, const char *data, int limit) {
    i32s strays = {0};
    UNROLLED for (int v = 0; v < 4; v++) {
        if (encoding == TE_F64) {
            f64s a = abs_F64(load_F64(encoding, data, v));
            strays |= (i32s)((a > 0) & (a < (f64s)((i64s){0} + ((int64_t)limit << 52))));
        } else { /* The addition takes a zero to the highest integer, and the rest to the lowest. */
            u32s bits = (load_words(encoding, data, v) & INT32_MAX) + INT32_MAX;
            strays |= (i32s)bits < (int32_t)(((uint32_t)limit << 23) + INT32_MAX);
        }
    }
    return any(strays);
}

INLINE void count_binades(te_encoding encoding, const char *data, size_t count, const te_block *block,
                          int64_t *histogram) {
    int64_t *zero_bin = histogram + TE_HISTOGRAM_ZERO;
    const size_t groups = count < FEW_ELEMENTS ? 0 : count / (GROUP * WORDS), whole = groups * GROUP * WORDS;
    int limit = SIGN_CODE(encoding) - 1; /* the exponents from here on are done with; at first, Inf's */
    int left = block->finite - block->zeros;

    *zero_bin += block->zeros;
    if (left) left -= count_singly(encoding, data + whole * SIZE_OF(encoding), count - whole, limit, zero_bin);

    double abs_max = GREATER(-block->min, block->max);
    int top = (int)(te_u64_at((const char *)&abs_max, 0) >> 52 & 0x7ff) + 52 - KEY_LESS_EXPONENT(encoding);
    for (int windows = 0; groups && left > 0 && windows < MOST_WINDOWS; windows++) {
        if (windows) {
            if (left <= (int)whole / 128) break;
            top = highest_below(encoding, data, groups, limit);
        }
        top = LESSER(top, limit - 1); /* in case another thread is writing to the tensor */
        if (top < 1) break; /* subnormals share one exponent */
        int first = GREATER(top - WINDOW + 1, 1), before = left;
        for (int negative = 0; negative < 2; negative++) {
            uint32_t counts[WINDOW] = {0};
            if (negative ? block->min >= 0 : block->max <= 0) continue;
            count_window(encoding, data, groups, (uint32_t)(first + negative * SIGN_CODE(encoding)), counts);
            for (int exponent = first; exponent <= top; exponent++) {
                int key = exponent + KEY_LESS_EXPONENT(encoding);
                zero_bin[negative ? -key : key] += counts[exponent - first];
                left -= (int)counts[exponent - first];
            }
        }
        limit = first;
        if (windows && before - left < left) break; /* too thinly spread for windows */
    }

    const size_t step = 4 * VECTOR_BYTES / (encoding == TE_F64 ? 8 : 4);
    for (size_t done = 0; left > 0 && done < whole; done += step, data += step * SIZE_OF(encoding))
        if (has_stray(encoding, data, limit)) left -= count_singly(encoding, data, step, limit, zero_bin);
}
