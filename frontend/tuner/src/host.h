// The library that has loaded the plugin: NCCL or RCCL.
#ifndef SHOAL_TUNER_HOST_H
#define SHOAL_TUNER_HOST_H

typedef void (*host_logger)(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);

enum { SUBSYSTEM_INIT = 0x1, SUBSYSTEM_TUNING = 0x40 };

typedef struct {
  host_logger logger;  // never null
  int error_level, info_level;
} host_log;

// Finds out how the library that owns the logger numbers its levels.
host_log host_log_of(host_logger logger);

#define LOG_ERROR(log, format, ...) \
  (log).logger((log).error_level, ~0UL, __FILE__, __LINE__, "TUNER/Shoal: " format, ##__VA_ARGS__)
#define LOG_INFO(log, subsystems, format, ...) \
  (log).logger((log).info_level, subsystems, __func__, __LINE__, "TUNER/Shoal: " format, ##__VA_ARGS__)

#endif
