/* The parts of libext2fs that are macros or struct fields, whose layout only its headers know. See sys.rs. */
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/types.h>

#include <ext2fs/ext2fs.h>

/* Defined in device.rs. Each returns 0 or an errno. */
extern int aenv_device_read(void *device, uint64_t offset, void *data, size_t length);
extern int aenv_device_write(void *device, uint64_t offset, const void *data, size_t length);

static struct struct_io_manager manager;

/* libext2fs hands a manager nothing but a name when it opens a channel. */
static _Thread_local void *device_being_opened;

static errcode_t channel_open(const char *name, int flags, io_channel *result) {
  (void)name, (void)flags;
  io_channel channel = calloc(1, sizeof *channel);
  if (!channel) return ENOMEM;
  channel->magic = EXT2_ET_MAGIC_IO_CHANNEL;
  channel->manager = &manager;
  channel->block_size = 1024;
  channel->refcount = 1;
  channel->private_data = device_being_opened;
  *result = channel;
  return 0;
}

static errcode_t channel_close(io_channel channel) {
  if (--channel->refcount == 0) free(channel);
  return 0;
}

static errcode_t channel_set_block_size(io_channel channel, int size) {
  channel->block_size = size;
  return 0;
}

/* A negative count is in bytes. */
static size_t length_of(io_channel channel, int count) {
  return count < 0 ? (size_t)-count : (size_t)count * channel->block_size;
}

static errcode_t channel_read(io_channel channel, unsigned long long block, int count, void *data) {
  return aenv_device_read(channel->private_data, block * channel->block_size, data, length_of(channel, count));
}

static errcode_t channel_write(io_channel channel, unsigned long long block, int count, const void *data) {
  return aenv_device_write(channel->private_data, block * channel->block_size, data, length_of(channel, count));
}

static errcode_t channel_read_32(io_channel channel, unsigned long block, int count, void *data) {
  return channel_read(channel, block, count, data);
}

static errcode_t channel_write_32(io_channel channel, unsigned long block, int count, const void *data) {
  return channel_write(channel, block, count, data);
}

/* A disk that is not finished is thrown away, so the order of writes protects nothing. */
static errcode_t channel_flush(io_channel channel) {
  (void)channel;
  return 0;
}

static struct struct_io_manager manager = {
    .magic = EXT2_ET_MAGIC_IO_MANAGER,
    .name = "aenv",
    .open = channel_open,
    .close = channel_close,
    .set_blksize = channel_set_block_size,
    .read_blk = channel_read_32,
    .write_blk = channel_write_32,
    .read_blk64 = channel_read,
    .write_blk64 = channel_write,
    .flush = channel_flush,
};

errcode_t shim_open(void *device, _Bool writable, ext2_filsys *fs) {
  initialize_ext2_error_table();
  device_being_opened = device;
  errcode_t error = ext2fs_open("disk", (writable ? EXT2_FLAG_RW : 0) | EXT2_FLAG_64BITS, 0, 0, &manager, fs);
  if (!error) (*fs)->default_bitmap_type = EXT2FS_BMAP64_RBTREE;
  return error;
}

int shim_is_out_of_space(errcode_t error) {
  return error == EXT2_ET_BLOCK_ALLOC_FAIL || error == EXT2_ET_INODE_ALLOC_FAIL;
}

int shim_is_bad_xattr(errcode_t error) { return error == EXT2_ET_EA_NO_SPACE || error == EINVAL; }

int shim_is_missing(errcode_t error) {
  return error == EXT2_ET_FILE_NOT_FOUND || error == EXT2_ET_NO_DIRECTORY || error == EXT2_ET_SYMLINK_LOOP;
}

/* Returns how many inodes of a group have ever been used, and gives the block of its first. */
uint32_t shim_inode_table(ext2_filsys fs, dgrp_t group, uint64_t *block) {
  uint32_t all = fs->super->s_inodes_per_group, unused = ext2fs_bg_itable_unused(fs, group);
  *block = ext2fs_inode_table_loc(fs, group);
  if (!ext2fs_has_group_desc_csum(fs)) return all;
  return ext2fs_bg_flags_test(fs, group, EXT2_BG_INODE_UNINIT) || unused > all ? 0 : all - unused;
}

errcode_t shim_read_file(ext2_filsys fs, ext2_ino_t ino, uint64_t offset, void *data, unsigned length, unsigned *got) {
  ext2_file_t file;
  errcode_t error = ext2fs_file_open(fs, ino, 0, &file);
  if (error) return error;
  error = ext2fs_file_llseek(file, offset, EXT2_SEEK_SET, NULL);
  if (!error) error = ext2fs_file_read(file, data, length, got);
  ext2fs_file_close(file);
  return error;
}

struct summary {
  uint64_t blocks, free_blocks;
  uint32_t block_size, inode_size, blocks_per_group, inodes_per_group, groups, inodes, free_inodes;
  uint8_t log_groups_per_flex, hash_version;
  _Bool clean, needs_recovery, checksummed, editable;
};

void shim_summarize(ext2_filsys fs, struct summary *summary) {
  struct ext2_super_block *super = fs->super;
  *summary = (struct summary){
      .blocks = ext2fs_blocks_count(super),
      .free_blocks = ext2fs_free_blocks_count(super),
      .block_size = fs->blocksize,
      .inode_size = EXT2_INODE_SIZE(super),
      .blocks_per_group = super->s_blocks_per_group,
      .inodes_per_group = super->s_inodes_per_group,
      .groups = fs->group_desc_count,
      .inodes = super->s_inodes_count,
      .free_inodes = super->s_free_inodes_count,
      .log_groups_per_flex = super->s_log_groups_per_flex,
      .hash_version = super->s_def_hash_version,
      .clean = super->s_state == EXT2_VALID_FS && !super->s_last_orphan &&
               !ext2fs_has_feature_journal_needs_recovery(super),
      .needs_recovery = ext2fs_has_feature_journal_needs_recovery(super),
      .checksummed = ext2fs_has_feature_metadata_csum(super),
      .editable = ext2fs_has_feature_extents(super) && ext2fs_has_feature_filetype(super) &&
                  ext2fs_has_feature_dir_index(super) && ext2fs_has_feature_xattr(super) &&
                  !ext2fs_has_feature_inline_data(super) && !ext2fs_has_feature_bigalloc(super) &&
                  !ext2fs_has_feature_ea_inode(super) && !ext2fs_has_feature_quota(super) &&
                  !ext2fs_has_feature_encrypt(super) && !ext2fs_has_feature_casefold(super),
  };
}

errcode_t shim_hash_name(ext2_filsys fs, const char *name, int length, uint32_t *hash) {
  int version = fs->super->s_def_hash_version;
  if (version <= EXT2_HASH_TEA && (fs->super->s_flags & EXT2_FLAGS_UNSIGNED_HASH))
    version += EXT2_HASH_LEGACY_UNSIGNED;
  ext2_dirhash_t minor;
  return ext2fs_dirhash(version, name, length, fs->super->s_hash_seed, hash, &minor);
}

errcode_t shim_read_block(ext2_filsys fs, blk64_t block, void *data) {
  return io_channel_read_blk64(fs->io, block, 1, data);
}

errcode_t shim_append_extent(ext2_extent_handle_t handle, blk64_t logical, blk64_t physical, uint32_t length) {
  struct ext2fs_extent last, extent = {.e_lblk = logical, .e_pblk = physical, .e_len = length};
  errcode_t error = ext2fs_extent_get(handle, EXT2_EXTENT_ROOT, &last);
  if (!error) error = ext2fs_extent_get(handle, EXT2_EXTENT_LAST_LEAF, &last);
  if (!error) error = ext2fs_extent_insert(handle, EXT2_EXTENT_INSERT_AFTER, &extent);
  return error ? error : ext2fs_extent_fix_parents(handle);
}

void shim_drop_root_reserve(ext2_filsys fs) {
  ext2fs_r_blocks_count_set(fs->super, 0);
  ext2fs_mark_super_dirty(fs);
}

void shim_mark_inode_tables_zeroed(ext2_filsys fs) {
  if (!ext2fs_has_group_desc_csum(fs)) return;
  for (dgrp_t group = 0; group < fs->group_desc_count; group++) {
    if (ext2fs_bg_flags_test(fs, group, EXT2_BG_INODE_ZEROED)) continue;
    ext2fs_bg_flags_set(fs, group, EXT2_BG_INODE_ZEROED);
    ext2fs_group_desc_csum_set(fs, group);
    ext2fs_mark_super_dirty(fs);
  }
}
