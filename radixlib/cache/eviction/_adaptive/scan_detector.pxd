# Tells a scan from other traffic. The hazard model cannot: it takes prompts that wait out a scan together for so many
# independent signs that their kind does not come back.

from libc.stdint cimport int64_t, uint32_t


cdef enum:
    RARE_RETURN = 32  # new pages for each that comes back, from which on the level rises
    HIGHEST = 4       # the level's limit in caches, so that a long scan outlasts a repeated document but still ends
    FADING = 128      # new pages for each that `patience` loses


# Everything is in pages. An *arrival* is the value that `new_pages` had when some pages came in.
cdef struct ScanDetector:
    int64_t capacity    # the most that the cache has held
    int64_t level       # recent new pages, beyond what those that came back can explain
    double patience     # the longest recent flood that did come back, as a batch job's next pass does
    uint32_t new_pages  # so far; it wraps round


cdef inline void add_new_pages(ScanDetector* scans, Py_ssize_t pages) noexcept:
    scans.new_pages += pages
    scans.level = min(scans.level + pages, HIGHEST * scans.capacity)
    scans.patience = max(0, scans.patience - pages / <double>FADING)


cdef inline void add_first_return(ScanDetector* scans, int64_t pages, uint32_t arrival) noexcept:
    cdef uint32_t since = scans.new_pages - arrival
    if since < scans.capacity:
        scans.patience = max(scans.patience, min(since + pages, scans.level))
    scans.level = max(0, scans.level - RARE_RETURN * pages)


cdef inline bint is_scan(const ScanDetector* scans) noexcept:
    return 2 * scans.level >= scans.capacity


cdef inline bint had_its_chance(const ScanDetector* scans, uint32_t arrival) noexcept:
    """New pages keep a quarter of the cache even in a scan, and more where floods have been coming back."""
    cdef uint32_t since = scans.new_pages - arrival
    return since >= max(scans.capacity / 4.0, 1.1 * scans.patience)
